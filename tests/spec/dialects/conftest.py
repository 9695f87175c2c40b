import textwrap
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from runyard.base.errors import UserError
from runyard.cli.plan import describe_job
from runyard.plan.as_yaml import native_yaml
from runyard.plan.planner import Invocation, Plan, make_plan


@dataclass
class Planned:
    plan: Plan

    @property
    def jobs(self):
        """As `plan --json` prints them."""
        return msgspec.json.decode(msgspec.json.encode([describe_job(job) for job in self.plan.jobs]))

    @property
    def job(self):
        [only] = self.jobs
        return only

    @property
    def sweep(self):
        return self.plan.groups[-1].blueprint.file.sweep

    @property
    def notes(self):
        return "\n".join(self.plan.notes)

    @property
    def missing(self):
        return "\n".join(self.plan.missing)

    def each(self, key):
        return [job[key] for job in self.jobs]

    def values(self, key):
        return [config[key] for config in self.each("config")]


class Planner:
    """Plans in this process. A file is given by its path, its text or its bytes."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, file, *overrides, name="job.yaml", **options):
        if isinstance(file, str):
            file = textwrap.dedent(file).lstrip("\n").encode()
        if isinstance(file, bytes):
            (self.folder / name).write_bytes(file)
            file = name
        return Planned(make_plan(Invocation(file and str(file), overrides=overrides, **options), None))

    def refuses(self, *arguments, **options):
        with pytest.raises(UserError) as refusal:
            self(*arguments, **options)
        return str(refusal.value)

    def native(self, planned):
        """The plan of the `--as-yaml` form, saved in another folder."""
        path = self.folder / "elsewhere" / "native-form.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(native_yaml(planned.plan), encoding="utf-8")
        again = self(path)
        assert {group.blueprint.draft.dialect for group in again.plan.groups} == {"native"}
        return again

    def keeps_in_native_form(self, planned):
        again = self.native(planned)
        assert again.jobs == planned.jobs
        assert [job.directory for job in again.plan.jobs] == [job.directory for job in planned.plan.jobs]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    return Planner(tmp_path)


@pytest.fixture(scope="session")
def samples():
    """A small file of each format, as text."""
    return {path.stem: path.read_text() for path in (Path(__file__).parent / "samples").iterdir()}
