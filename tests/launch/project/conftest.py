import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.isolation import SYSTEM_PYTHON, AsNobody


@pytest.fixture(scope="module")
def nobodys_cache():
    """Compiling the rules that find secrets takes longer than any of these tests."""
    same_python = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    if os.geteuid() or subprocess.run(["env", SYSTEM_PYTHON, "-c", same_python]).returncode:
        pytest.skip("needs root, and a system Python of this version")
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, "nobody")
        yield folder


@pytest.fixture
def as_nobody(nobodys_cache):
    with tempfile.TemporaryDirectory() as folder:
        driver = AsNobody(Path(folder, "own"), nobodys_cache)
        yield driver
        driver.close()
