"""What each kind of process loads. The import rules cannot tell, as they count imports in functions too."""

import subprocess
import sys
from pathlib import Path

import pytest

import runyard as package

SOURCE = Path(package.__file__).parent
HEAVY = {"torch", "transformers"}


def modules(*patterns):
    paths = [path for pattern in patterns for path in SOURCE.glob(pattern)]
    names = [".".join(path.relative_to(SOURCE.parent).with_suffix("").parts) for path in paths]
    assert names
    return sorted(name.removesuffix(".__init__") for name in names)


def loaded_by(names):
    script = "import importlib, sys; list(map(importlib.import_module, sys.argv[1:])); print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return set(ran.stdout.split())


def imported_in(output):
    """From the lines of PYTHONPROFILEIMPORTTIME."""
    lines = [line for line in output.splitlines() if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip() for line in lines}


def test_settings_flags_and_the_recipe_interface_load_without_torch():
    names = modules("recipes/*/config.py", "recipes/*/flags.py", "train/config.py", "train/recipe.py")
    assert not HEAVY & loaded_by(names)


def test_packages_load_without_torch():
    # The job's hook is no part of the package: a job's own Python loads it by its path.
    assert not HEAVY & loaded_by([name for name in modules("**/__init__.py") if "python_hook" not in name])


def test_no_commands_module_loads_torch():
    assert not HEAVY & loaded_by(modules("cli/*.py"))


@pytest.mark.slow
def test_the_launcher_loads_no_torch_and_the_supervisor_no_pydantic(runyard):
    profiled = {"PYTHONPROFILEIMPORTTIME": "1"}
    launcher = imported_in(runyard("run", "--", "echo", "step=1", "loss=2", env=profiled).stderr)
    supervisor = imported_in((runyard.home / "1/attempt-1/supervisor.txt").read_text())
    listing = imported_in(runyard("ls", env=profiled).stderr)
    assert "pydantic" in launcher and not HEAVY & launcher
    assert "runyard.launch.supervisor.execution" in supervisor
    assert not {"pydantic", *HEAVY} & supervisor
    assert "runyard.store.status" in listing and not {"pydantic", *HEAVY} & listing
