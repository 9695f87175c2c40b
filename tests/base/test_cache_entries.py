import re
from pathlib import Path

import runyard
from runyard.base.cache_entries import SHELVES


def test_gc_knows_every_shelf_that_data_is_cached_on():
    source = "".join(path.read_text() for path in Path(runyard.__file__).parent.rglob("*.py"))
    used = re.findall(r'\b(?:cached_folder|cache_folder|cache_entry)\(\s*"(\w+)"', source)
    assert len(used) > 10 and set(used) <= set(SHELVES)
