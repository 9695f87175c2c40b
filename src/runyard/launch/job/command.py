"""Gets a job's working folder ready, and makes the command line and variables of each of its processes."""

import functools
import math
import os
import shlex
import shutil
from pathlib import Path

import msgspec

from runyard.base.allocator import variables_for_training
from runyard.base.errors import RunyardError
from runyard.base.files import write_atomic
from runyard.base.pulse import WATCH_VARIABLE
from runyard.base.units import first_few
from runyard.launch.job import slurm_setting
from runyard.launch.job.isolation import Isolator
from runyard.launch.job.mounts import with_mounts
from runyard.launch.job.needed_files import (
    ReferencedFiles,
    copy_parents_files,
    files_of_needs,
    folders_of_needs,
    has_files_to_continue,
)
from runyard.launch.job.process import JobLog
from runyard.launch.job.recorded_code import RecordedCode
from runyard.launch.job.secret_search import SecretSearch
from runyard.launch.job.strict_shell import strictly
from runyard.launch.job.variables import PYTHON_HOOK, need_variables, place_of, search_path, variables
from runyard.launch.job.worker import worker_command
from runyard.launch.nodes.rendezvous import Rendezvous
from runyard.launch.project.recorded_secrets import learn_secrets
from runyard.launch.project.workspace import Workspace, set_aside, shared_paths
from runyard.spec.file_references import in_command, in_settings
from runyard.spec.job import Command, Job
from runyard.spec.secret_files import learn_from_secret_files
from runyard.spec.secrets import Secrets
from runyard.spec.shell_quoting import find_shell_text
from runyard.spec.template import FIELD, env_of, render_command
from runyard.store import records
from runyard.store.home import Home
from runyard.store.records import RunRecord, Start
from runyard.store.run import Attempt
from runyard.store.script_checkpoints import can_continue, hand_over


class JobStart:
    """All nodes share the working folder. Only node 0 calls `prepare` and `tidy`."""

    def __init__(self, attempt: Attempt, start: Start, secrets: Secrets) -> None:
        self._attempt, self._start, self._secrets = attempt, start, secrets
        self.record = attempt.run.record()
        request = attempt.request()
        self._code = request.code
        self._recorded_job = request.job
        self.job = job = secrets.reveal(request.job)
        self._workspace = Workspace.of(attempt.run, self._code)
        self._revealed = learn_secrets(attempt.run, self._code, secrets, self.record.file)
        if self._code is not None and self._workspace is None:
            learn_from_secret_files(Path(job.directory), os.listdir(job.directory), secrets)
        self._search = SecretSearch(attempt, secrets)
        self._isolator = self._recorded_code = None
        if self._workspace is not None:
            needed = folders_of_needs(attempt.run, self.record)
            self._isolator = Isolator(self._workspace, attempt, job, needed)
            self._recorded_code = RecordedCode(self._workspace, attempt, job)
        view = self._isolator.view_of if self._isolator else lambda path: None
        self._referenced = ReferencedFiles(attempt, self.record, view, workspace=self._workspace)
        ran = [other for other in attempt.run.attempts()[:-1] if (other.path / "config.json").exists()]
        self._earlier = ran[-1] if ran else None
        self.continues = (
            bool(ran) and can_continue(attempt.run, job) and has_files_to_continue(attempt.run, job)
        )

    def prepare(self, rendezvous: Rendezvous, log: JobLog) -> None:
        job, attempt = self.job, self._attempt
        if (left := Workspace.of(attempt.run, self._code)) is not None:
            left.detach_excluded()  # from an attempt that was killed
        if self._earlier is not None and not self.continues:
            set_aside(self._earlier)
            lacks = "has yet to write the file that `resume:` names" if job.resume else "has no `resume:`"
            log.say(
                f"the job {lacks}, so its command starts over. "
                f"The files that it wrote are kept in {self._earlier.folder}."
            )
        if self.continues and not job.continues:
            hand_over(attempt)
        attempt.run.output_dir.mkdir(exist_ok=True)
        if self._workspace is not None and self._isolator is not None:
            for path in self._workspace.restore_edited(attempt.path / "edited"):
                log.say(
                    f"the run's copy of {path} was edited, so the recorded file takes its place. The edit is "
                    f"kept in {attempt.path / 'edited'}. "
                    f"To run that edit, make it in {self._workspace.root / path} "
                    "and resume with --code current."
                )
            self._workspace.fill(shared_paths(job))
        self._search.begin()
        if self._workspace is not None and self.record.files_of is not None and not self.continues:
            copy_parents_files(attempt.run, self.record, self._workspace)
        if self._isolator is not None and self._recorded_code is not None:
            self._isolator.lead(self._revealed, files_of_needs(attempt.run, self.record, log.say))
            self._recorded_code.check(has_mounts=self._isolator.has_mounts)
            self._outputs_of_needs()  # they may have to be copied
        if job.recipe is None:
            self._command()  # a file that it names may be missing, or have to be copied
        if job.resources.launcher == "none":
            write_atomic(attempt.hostfile_path, rendezvous.host_file(job).encode())

    def commit(self) -> None:
        """From here on, later attempts count this one as having run."""
        config = in_settings(self._recorded_job.config, self._referenced.path_of)
        (self._attempt.path / "config.json").write_bytes(msgspec.json.encode(config))

    def tidy(self, log: JobLog) -> None:
        if self._recorded_code is not None and (exposed := self._recorded_code.close()):
            records.write(self._attempt.edited_code_path, exposed)
            log.say(f"warning: {first_few(exposed)} changed while the job ran, and it may have run the edit.")
        if self._isolator is not None:
            self._isolator.close()
        if self._workspace is not None and self._attempt.is_newest():
            if (self._attempt.path / "config.json").exists():
                self._workspace.note_changes()
            self._workspace.detach_excluded()
        if self._attempt.is_newest():
            self._referenced.remove_copies()
            self._search.finish(log.say)

    def stale_read(self, log: JobLog) -> str | None:
        return self._recorded_code.stale_read(log.say) if self._recorded_code else None

    def leave(self) -> None:
        """On the other nodes, in place of `tidy`."""
        if self._recorded_code is not None:
            self._recorded_code.close()
        if self._isolator is not None:
            self._isolator.close()

    def process(
        self, rendezvous: Rendezvous, rank: int, more: dict[str, str], command: Command | None = None
    ) -> tuple[list[str], Path, dict[str, str]]:
        """The arguments, folder and variables of a rank, or of another `command` in the same setting."""
        job, attempt, is_own_command = self.job, self._attempt, command is None
        cwd, python = place_of(job, self._workspace, fills=False) if self._code else (attempt.path, {})
        inherited = rendezvous.defaults(job, attempt) | self._outputs_of_needs()
        env = variables(attempt, self.record, job, self._start, inherited)
        env |= {"PYTHONPATH": search_path(PYTHON_HOOK, env.get("PYTHONPATH")), **python, "PWD": str(cwd)}
        env |= rendezvous.identity(job, attempt, rank) | more
        slurm_setting.adjust(env, job, attempt, rendezvous.node.rank, cwd)
        if self._secrets.reveal(self._recorded_job.config) != self._recorded_job.config:
            env |= self._secrets.handover()  # for the worker, and for runyard.config()
        if job.recipe is not None:
            argv = worker_command("train", attempt.folder)
            env["RUNYARD_CAPTURE"] = "off"  # a recipe records its own metrics
            if not env.get("CUDA_VISIBLE_DEVICES"):  # launching kernels wants quick small allocations
                env |= variables_for_training(env)
            if self._code is not None:
                env["PYTHONPATH"] = search_path(str(cwd), env["PYTHONPATH"])
        else:
            command = command or self._command()
            env |= in_settings({name: env[name] for name in job.env}, self._referenced.path_of)
            argv = [shutil.which("bash") or "/bin/sh", "-c", command] if isinstance(command, str) else command
            if self.continues and job.continues:
                env["RUNYARD_RESUMING"] = "1"
        argv = fill_run_fields(argv, cwd, env, job, attempt, self.record, rendezvous)
        argv = strictly(argv) if is_own_command else argv
        argv = _out_of_sight(argv, env, self._secrets)
        if self._isolator is None or self._recorded_code is None:
            return with_mounts(argv, cwd, env, job, attempt, self.record, {}), cwd, env
        env |= self._isolator.hook_variables() | self._recorded_code.hook_variables(env)
        if binds := self._isolator.read_only_binds(Path(env[WATCH_VARIABLE])):
            binds |= self._recorded_code.binds()
        argv = with_mounts(argv, cwd, env, job, attempt, self.record, binds)
        argv = self._isolator.wrap(argv, cwd, env, rank)
        self._recorded_code.watch(self._isolator.namespace)
        return argv, cwd, env

    def admit_tasks(self, rendezvous: Rendezvous, rank: int, more: dict[str, str]) -> None:
        """On Slurm: check this node's GPUs, and let the tasks of the job's own srun join its processes."""
        if not slurm_setting.is_on_slurm(self._attempt):
            return
        slurm_setting.check_gpus(self.job)
        if slurm_setting.may_call_srun(self.job, self._attempt):
            argv, _, env = self.process(rendezvous, rank, more, ["true"])
            changed = {"TMPDIR": env["TMPDIR"]} if env.get("TMPDIR") != os.environ.get("TMPDIR") else {}
            slurm_setting.offer_entry(self._attempt, argv[:-1], more | changed)

    def original_of(self, path: str) -> str:
        return self._workspace.original_of(path) if self._workspace else path

    def _outputs_of_needs(self) -> dict[str, str]:
        output_of = self._referenced.output_of if self._isolator else lambda run: run.output_dir
        return need_variables(Home.of(self._attempt.run), self.record, output_of)

    def _command(self) -> Command:
        config = in_settings(self.job.spelled_config(), self._referenced.path_of)
        resume = self.job.resume if self.continues else None
        template = (resume and resume.command) or self.job.command
        if template is None:
            raise RunyardError("the job has no command.")
        command = in_command(render_command(template, config), self._referenced.path_of)
        if resume is not None and resume.args:
            extra = list(in_command(render_command(resume.args, config), self._referenced.path_of))
            command = (
                f"{command.rstrip()} {shlex.join(extra)}" if isinstance(command, str) else command + extra
            )
        return self._workspace.redirect(command) if self._workspace else command


def fill_run_fields(
    argv: list[str],
    cwd: Path,
    env: dict[str, str],
    job: Job,
    attempt: Attempt,
    record: RunRecord,
    rendezvous: Rendezvous,
) -> list[str]:
    """The arguments with their fields filled. The variables that have any are filled in `env`."""

    @functools.cache
    def fact(name: str) -> str:
        if name == "wandb_config":
            return _wandb_config(attempt)
        known = {
            "output": attempt.run.output_dir,
            "config": attempt.path / "config.json",
            "id": attempt.run.id,
            "name": record.job.name,
            "directory": cwd,
            "gpus": math.ceil(job.resources.gpus or 0),
            "nodes": job.resources.nodes,
            "node_rank": rendezvous.node.rank,
            "leader": rendezvous.leader,
            "port": rendezvous.port,
            "hostfile": attempt.hostfile_path,
        }
        return str(known[name])

    def filled(text: str) -> str:
        return FIELD.sub(lambda match: fact(match[1]), text)

    env |= {name: filled(value) for name, value in env_of(job).items() if FIELD.search(value)}
    return list(map(filled, argv)) if isinstance(job.command, list) else argv


def _out_of_sight(argv: list[str], env: dict[str, str], secrets: Secrets) -> list[str]:
    """Every user can list a process's arguments, so a shell gets a text with a secret through `env`."""
    shell, at = find_shell_text(argv) or ("", 0)
    if shell not in ("bash", "sh", "dash", "zsh") or secrets.scrub(argv[at]) == argv[at]:
        return argv
    env["RUNYARD_SHELL_TEXT"] = argv[at]
    return [*argv[:at], 'eval "unset RUNYARD_SHELL_TEXT; $RUNYARD_SHELL_TEXT"', *argv[at + 1 :]]


def _wandb_config(attempt: Attempt) -> str:
    import yaml  # only here, since every supervisor loads this module

    path = attempt.path / "wandb-config.yaml"
    entries = {key: {"value": value} for key, value in attempt.request().job.config.items()}
    write_atomic(path, yaml.safe_dump({"wandb_version": 1, **entries}).encode())
    return str(path)
