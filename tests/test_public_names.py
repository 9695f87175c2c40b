"""The Python names that users may rely on: those of every release, and those that the manual shows today."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import runyard

ROOT = Path(__file__).parents[1]
# The architecture page is for developers, and names modules that are not public.
MANUAL = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/architecture.md"}

# What the manual of 0.1.0 showed. A name leaves this table only with an upgrade step in the changelog.
RELEASED = {
    "runyard": """__version__ config log output_dir should_stop runs Runs RunInfo
        Recipe RecipeConfig ModelConfig DataConfig Batch Draw Objective Sampling""",
    "runyard.Runs": "history",
    "runyard.RunInfo": "history",
    "runyard.Draw": "generator",
    "runyard.Recipe": """Config Options metric higher_is_better bf16_weights fixed_shapes read drawn
        build_model batch prepare objectives draw steps_per_epoch step_limit lr_multiple evaluate summarize
        rate_factor should_stop clip_group optimizer is_elementwise previews write_output logged warnings
        sample export save_assets weights""",
    "runyard.base.errors": "UserError",
    "runyard.optim": "MultistepAdam",
    "runyard.spec.flag_table": """FlagTable To Derived NoEffect Refused one_of switch listed
        Original Translation Original.local Original.fetch Translation.set_batch""",
    "runyard.train.sampling": "SampleOptions",
}
# Slurm's copy of a script, a stored command or an older process starts these by name.
STARTED_BY_NAME = [
    "runyard.cli.main.main",
    "runyard.launch.slurm.allocation",
    "runyard.launch.supervisor",
    "runyard.launch.trackers",
    "runyard.worker",
    "runyard.worker.survey",
]
# Not the files runyard.yaml and runyard.schema.json, nor a module after `python -m`.
DOTTED = re.compile(r"(?<![\w/.-])(?<!-m )runyard(?!\.(?:yaml|schema)\b)(?:\.[A-Za-z_]\w*)+")


def names_in(text):
    """The dotted names in a page's prose and code, and what its examples import."""
    names = set()
    for statement in re.findall(r"^ *(from runyard\S* import (?:\([^)]*\)|.*))", text, re.MULTILINE):
        (node,) = ast.parse(statement).body
        names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names | set(DOTTED.findall(text))


def missing(names):
    def is_there(name):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return False
        return True

    return sorted(name for name in names if not is_there(name))


def shown():
    return {name for page in MANUAL for name in names_in(page.read_text())}


def test_a_name_that_a_page_gets_wrong_is_found():
    page = "`runyard.log()` and `runyard.lgo`, in runyard.yaml\nfrom runyard import (\n Batch,\n Bacth)\n"
    assert missing(names_in(page)) == ["runyard.Bacth", "runyard.lgo"]


@pytest.mark.slow
def test_every_released_name_imports():
    names = [f"{place}.{name}" for place, names in RELEASED.items() for name in names.split()]
    assert missing(names + STARTED_BY_NAME) == []


@pytest.mark.slow
def test_every_name_that_the_manual_shows_imports():
    assert {"runyard.Recipe", "runyard.spec.flag_table.FlagTable", "runyard.optim.MultistepAdam"} <= shown()
    assert missing(shown()) == []


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"[`.](\w+)", (ROOT / "docs/api.md").read_text()))
    public = {name.rpartition(".")[2] for name in shown()} | set(runyard.__all__)
    assert sorted(public - listed) == []


@pytest.mark.parametrize(
    ("name", "place"), [("UserError", "runyard.base.errors"), ("SampleOptions", "runyard.train.sampling")]
)
def test_a_name_with_two_paths_is_one_class(name, place):
    assert getattr(runyard, name) is pkgutil.resolve_name(f"{place}.{name}")


@pytest.mark.slow
def test_runyard_loads_each_name_on_first_use_and_never_torch():
    script = """
import sys, runyard
print([name for name in ("pydantic", "numpy", "click") if name in sys.modules])
from runyard import *
print(Source.__name__, "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert result.stdout == "[]\nSource False\n", result.stderr


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert versions[0] == runyard.__version__
