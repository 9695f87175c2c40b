"""A shell command may stop at a part that printed nothing."""

import pytest

pytestmark = pytest.mark.slow


def test_why_names_the_line_and_the_stage_that_failed(runyard):
    lines = "echo start\nx=$(grep plum-4821-harbour-97 job.yaml/ 2>&1)\necho never"
    for text, cause, has_rule in (
        (lines, "exit code 2, at line 2: x=$(grep <secret:HUB_TOKEN> job.yaml/ 2>&1)", True),
        ("true; false | cat", "in the stage `false` at line 1: false | cat", True),
        ("false", "exit code 1", False),
    ):
        runyard("run", "--", "sh", "-c", text, code=1, env={"HUB_TOKEN": "plum-4821-harbour-97"})
        (found,) = runyard.json("why", "last")["findings"]
        assert cause in found["cause"] and ("`|| true`" in found["remedy"]) == has_rule
