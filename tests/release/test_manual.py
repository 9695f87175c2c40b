"""What the manual of 0.1.0 showed is still taken. `manual-0.1.0/` holds its commands, job files and names."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from runyard import recipes
from runyard.cli.main import runyard as cli
from runyard.cli.targets import target_named
from runyard.spec.job_file import JobFile
from runyard.spec.reference import settings_of

from support.command_lines import command_of, parse

MANUAL = Path(__file__).with_name("manual-0.1.0")
NAMES = yaml.safe_load((MANUAL / "names.yml").read_text())
LINES = (MANUAL / "commands.txt").read_text().splitlines()[1:]
ORIGINALS = {"run.sh", "train_vae_snli.yaml", "configs.yml", "beaker.yml"}
# A default enters this table only with an upgrade step in the changelog.
CHANGED_DEFAULTS = {"sweep.goal": None}


def options_in(parameters):
    return {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}


def defaults_of(kind):
    return {setting.key: setting.default for setting in settings_of(kind)}


def assert_plans_as_before(line, jobs):
    words = [word for word in shlex.split(line)[1:] if word not in ("--detach", "--as-yaml")]
    if "--on" in words:  # a plan for Ray would look for the cluster
        del words[words.index("--on") : words.index("--on") + 2]
    result = CliRunner().invoke(cli, ["plan", "--json", *words], catch_exceptions=False)
    assert len(json.loads(result.stdout)) == int(jobs), line


def planned_lines(*, of_originals):
    counted = [line.split("  # ") for line in LINES if "  # " in line]
    return [(line, jobs) for line, jobs in counted if bool(ORIGINALS & set(line.split())) == of_originals]


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(MANUAL, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for variable in ("RUNYARD_HOME", "RUNYARD_CACHE", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path


def test_every_command_line_parses():
    for line in LINES:
        parse(shlex.split(line, comments=True))


def test_every_option_is_still_there():
    for name, options in NAMES["options"].items():
        assert set(options.split()) <= options_in(command_of(name.split())[0].params), name
    for name, options in NAMES["sample options"].items():
        assert set(options.split()) <= options_in(recipes.recipe_class(name).Options.click_options()), name


def test_every_setting_keeps_its_default():
    assert (NAMES["job keys"] | CHANGED_DEFAULTS).items() <= defaults_of(JobFile).items()
    for name, own in NAMES["recipes"].items():
        assert (NAMES["every recipe"] | own).items() <= defaults_of(recipes.config_class(name)).items(), name


def test_the_targets_are_read(project):
    backends = [target_named(name).backend for name in ("big", "box", "lab")]
    assert backends == ["slurm", "local", "ray"]


def test_every_job_plans(project):
    lines = planned_lines(of_originals=False)
    assert len(lines) > 50
    for line, jobs in lines:
        assert_plans_as_before(line, jobs)


@pytest.mark.slow
def test_every_job_of_an_original_file_plans(project, shared):
    for path in (shared / "formats/originals").iterdir():
        shutil.copyfile(path, project / path.name)
    lines = planned_lines(of_originals=True)
    assert len(lines) > 10
    for line, jobs in lines:
        assert_plans_as_before(line, jobs)
