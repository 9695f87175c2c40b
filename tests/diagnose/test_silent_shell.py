"""A shell command may stop at a part that printed nothing."""

import pytest

pytestmark = pytest.mark.slow


def test_why_gives_the_shells_rule_only_where_it_may_be_the_cause(runyard):
    for line, is_said in (("newest=$(ls *.pt 2>/dev/null | head -1)", True), ("false", False)):
        job = runyard.write("job.yaml", f"command: '{line}'")
        runyard("run", job, code=None)
        assert ("`|| true`" in " ".join(runyard("why", "last").stdout.split())) == is_said
