"""`restore`: a run's code, command and pinned requirements, in a folder that needs no home."""

import contextlib
import json
import os
import re
import shlex
import tomllib
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import remove_tree, temporary_name
from runyard.base.readers import readers_of, restrict
from runyard.base.reflinks import clone_or_copy
from runyard.launch.job.needed_files import ReferencedFiles, files_of_needs
from runyard.launch.project.fingerprints import named_paths
from runyard.spec.file_references import Reference, in_command, in_settings
from runyard.spec.job import Job
from runyard.spec.job_file import draft_of
from runyard.spec.secrets import MARKER, marker
from runyard.spec.template import FIELD, command_of, env_of, words_of
from runyard.spec.yaml_writer import dump_yaml
from runyard.store.home import Home
from runyard.store.records import Environment, RunRecord
from runyard.store.run import Run
from runyard.store.run_files import OUTPUT, written_files
from runyard.store.snapshots import Snapshots, is_source

_HERE = "\0here\0"  # stands for the folder, which the script finds when it runs
_FIELDS = {"output": f"{_HERE}/output", "config": f"{_HERE}/config.json", "leader": "127.0.0.1"}
_FIELDS |= {"wandb_config": f"{_HERE}/wandb-config.yaml", "node_rank": "0", "port": "29500"}
_RANKS = """\
export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE={ranks} LOCAL_WORLD_SIZE={ranks}
started=()
for rank in $(seq 0 $((WORLD_SIZE - 1))); do
  RANK=$rank LOCAL_RANK=$rank {command} &
  started+=($!)
done
for process in "${{started[@]}}"; do wait "$process"; done"""


def restore_run(run: Run, folder: Path) -> list[str]:
    """Returns what the reader must still see to. The folder appears whole, or not at all."""
    record = run.record()
    if record.job.recipe is None and record.job.command is None:
        raise UserError(f"run {run.id} was imported from a log, so it has nothing to run.")
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} already exists; name a new or empty folder.")
    folder = folder.resolve()
    draft = temporary_name(folder)
    draft.mkdir(parents=True)
    try:
        restrict(draft, readers_of(run.path, folder))
        notes = _Restorer(run, record, draft).write()
        if folder.exists():  # it may be someone's current folder, so it stays
            restrict(folder, readers_of(run.path, folder))
            for entry in draft.iterdir():
                entry.rename(folder / entry.name)
        else:
            draft.rename(folder)
    finally:
        remove_tree(draft)
    return notes


class _Restorer:
    def __init__(self, run: Run, record: RunRecord, folder: Path) -> None:
        self._run, self._record, self._job, self._folder = run, record, record.job, folder
        self._code = record.code
        self._environment = run.latest().environment()
        self._start = os.path.relpath(record.job.directory, record.code.root) if record.code else "."
        self._notes: list[str] = []

    def write(self) -> list[str]:
        (self._folder / "code" / self._start).mkdir(parents=True)
        self._write_code()
        self._write_other_runs_files()
        if self._environment is not None:
            (self._folder / "requirements.txt").write_text(self._requirements(self._environment))
        body = self._recipe() if self._job.recipe else self._command()
        if self._job.image:
            self._notes.append(f"It ran in the image {self._job.image}.")
        self._notes += [f"It expects {one.source or 'data'} at {at}." for at, one in self._job.mounts.items()]
        lines = ["#!/usr/bin/env bash", *(f"# {' '.join(line.splitlines())}" for line in self._header())]
        lines += ["set -euo pipefail", 'here=$(cd "$(dirname "$0")" && pwd)']
        lines += [f"cd {self._quoted(os.path.normpath(f'{_HERE}/code/{self._start}'))}", *body]
        (script := self._folder / "run.sh").write_text("\n".join(lines) + "\n", encoding="utf-8")
        script.chmod(0o755)
        return self._notes

    def _header(self) -> list[str]:
        lines = [f"Repeats the run {self._job.name}."]
        if self._environment is not None:
            lines.append(
                f"First, in a new Python {self._environment.python}: pip install -r requirements.txt"
            )
        if self._code is not None and self._code.commit:
            lines.append(f"The code is commit {self._code.commit}{', with changes' * self._code.dirty}.")
        if (outcome := self._run.latest().outcome()) is not None and outcome.metrics:
            lines.append(f"It ended with: {json.dumps(outcome.metrics)}")
        return lines + self._notes

    def _write_code(self) -> None:
        if self._code is None:
            return
        if self._code.stored is None:
            raise UserError(f"run {self._run.id} ran in place, and its code was not recorded.")
        store, top = Snapshots(self._run.path.parent), self._folder / "code"
        snapshot = store.read(self._code.stored)
        for name in ["", *sorted(snapshot.folders)]:
            store.make_folder(snapshot, name, top / name)
        for name, entry in snapshot.files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            store.copy_out(entry, top / name, Path(self._code.root, name))
        for name, target in snapshot.links.items():
            if not os.path.isabs(target):
                (top / name).symlink_to(target)
        absent = [*snapshot.data, *(name for name, target in snapshot.links.items() if os.path.isabs(target))]
        if absent:
            listed = ", ".join(absent[:10]) + ", ..." * (len(absent) > 10)
            self._notes.append(f"The record leaves out data. Put what the job reads into code/: {listed}")
        if outside := self._named_outside(Path(self._code.root)):
            self._notes.append(
                f"It names paths outside its project, which are not here: {', '.join(outside)}"
            )
        if self._code.snapshot is None:
            self._notes.append("It ran in place, so only its source and tracked files were recorded.")
        if snapshot.secret:
            self._notes.append(f"Take the secret out before you pass this on: {', '.join(snapshot.secret)}")

    def _named_outside(self, root: Path) -> list[str]:
        """Those that the command spells as relative paths, which lead elsewhere from the new folder."""
        said = " ".join([*words_of(command_of(self._job)), *env_of(self._job).values()])
        outside = [path for path in map(Path, named_paths(self._job)) if not path.is_relative_to(root)]
        spelled = [os.path.relpath(path, self._job.directory) for path in outside if path not in root.parents]
        return [path for path in spelled if path in said]

    def _write_other_runs_files(self) -> None:
        if self._code is None:
            return
        root, top = os.path.realpath(self._code.root), self._folder / "code"
        given = files_of_needs(self._run, self._record, self._notes.append)
        copies = {top / os.path.relpath(path, root): source for path, source in given.items()}
        copies = {
            copy: source for copy, source in copies.items() if not (is_source(copy.name) and copy.exists())
        }
        files_of = self._record.files_of
        for one in Home.of(self._run).existing([files_of] if files_of else []):
            for file in written_files(one):
                inside = file.path.replace(OUTPUT, str(self._folder / "output"), 1)
                copies[top / self._start / inside] = file.location
        for copy, source in copies.items():
            if (copy := Path(os.path.normpath(copy))).is_relative_to(self._folder):
                copy.parent.mkdir(parents=True, exist_ok=True)
                clone_or_copy(source, copy)
            else:
                self._notes.append(f"It also had {source}, above its project.")

    def _requirements(self, environment: Environment) -> str:
        lines, own = [], _project_name(self._folder / "code")
        for name, version in environment.packages.items():
            public, _, build = version.partition("+")
            if name == own:
                lines.append("--editable ./code")
            elif name == "runyard":  # which no package index has
                lines.append(f"# runyard {version}, for a job that imports it or is a recipe")
            else:
                notes = [f"the build {build}"] * bool(build)
                notes += [f"from {environment.origins[name]}"] if name in environment.origins else []
                lines.append(f"{name}=={public}" + f"  # it was {', '.join(notes)}" * bool(notes))
        for library in environment.libraries:
            commit = f", at commit {library.commit}" if library.commit else ""
            lines.append(f"# It also imported {library.place!a}{commit}")
        return "".join(f"{line}\n" for line in lines)

    def _recipe(self) -> list[str]:
        data = {
            key: value for key, value in draft_of(self._job).data.items() if key not in ("needs", "directory")
        }
        (self._folder / "job.yaml").write_text(dump_yaml({**data, "directory": f"code/{self._start}"}))
        self._notes.append("It is a recipe, so it needs runyard, and its data at the paths in job.yaml.")
        if self._record.parent is not None and self._record.parent.step is not None:
            self._notes.append(
                f"It continued from step {self._record.parent.step} of run {self._record.parent.id}, and "
                "job.yaml starts afresh. `runyard pack` keeps that checkpoint."
            )
        return ['exec runyard run "$here/job.yaml"']

    def _command(self) -> list[str]:
        job, attempt = self._with_copies_of_referenced_files(), self._run.latest()
        (self._folder / "config.json").write_text(json.dumps(self._job.config, indent=2))
        with contextlib.suppress(FileNotFoundError):
            clone_or_copy(attempt.path / "wandb-config.yaml", self._folder / "wandb-config.yaml")
        env = {"RUNYARD_OUTPUT": _FIELDS["output"], "RUNYARD_CONFIG": _FIELDS["config"]}
        env |= {"RUNYARD_RUN_ID": str(self._run.id), "RUNYARD_RUN_NAME": job.name}
        if (start := attempt.start()) is not None and start.threads:  # the count can change a sum's last bits
            env |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(start.threads))
        for name, value in env_of(job).items():
            env[name] = marker(name) if MARKER.fullmatch(value) else value
        lines = [f"export {name}={self._quoted(value)}" for name, value in env.items()]
        lines.append('mkdir -p "$RUNYARD_OUTPUT"')
        command = command_of(job) or []
        words = ["bash", "-eo", "pipefail", "-c", command] if isinstance(command, str) else command
        text = " ".join(map(self._quoted, words))
        if job.resources.nodes > 1:
            self._notes.append(f"It ran on {job.resources.nodes} nodes, and this script uses one machine.")
        ranks = job.resources.local_ranks * (1 if job.resources.launcher else job.resources.nodes)
        return [*lines, _RANKS.format(ranks=ranks, command=text) if ranks > 1 else f"exec {text}"]

    def _with_copies_of_referenced_files(self) -> Job:
        copies = ReferencedFiles(self._run.latest(), self._record, lambda path: None, self._folder / "inputs")
        start = self._folder / "code" / self._start
        job = self._job

        def path_of(reference: Reference) -> str:
            return os.path.relpath(copies.path_of(reference), start)

        self._job = job = job.but(config=in_settings(job.config, path_of), env=in_settings(job.env, path_of))
        return job.but(command=in_command(job.command or [], path_of))

    def _quoted(self, text: str) -> str:
        """One word for the shell, without this machine's paths, and with variables for secrets."""
        resources = self._job.resources
        fields = _FIELDS | {"id": str(self._run.id), "name": self._job.name, "nodes": "1"}
        fields |= {"gpus": str(int(resources.gpus or 0)), "directory": f"{_HERE}/code/{self._start}"}
        text = FIELD.sub(lambda match: fields.get(match[1], match[0]), text)
        if self._environment is not None:
            text = re.sub(rf"(?<!\S){re.escape(self._environment.interpreter)}(?!\S)", "python", text)
        if self._code is not None:
            text = re.sub(rf"(?<![\w/.-]){re.escape(self._code.root)}(?![^/\s'\"])", f"{_HERE}/code", text)
        parts = re.split(f"({_HERE}|<secret:[^>]+>)", text)
        return "".join(map(_shell_part, filter(None, parts))) or "''"


def _shell_part(part: str) -> str:
    if secret := MARKER.fullmatch(part):
        name = re.sub(r"\W", "_", secret[1])
        return f'"${{{name}:?is a secret, which the record does not hold}}"'
    return '"$here"' if part == _HERE else shlex.quote(part)


def _project_name(code: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        name = tomllib.loads((code / "pyproject.toml").read_text(encoding="utf-8"))["project"]["name"]
        return re.sub(r"[-_.]+", "-", name).lower()
    return None
