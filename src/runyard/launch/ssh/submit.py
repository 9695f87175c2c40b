"""`run`, `resume` and `fork` on a target behind ssh. Each fills in the `Submission` from the mirror."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from runyard.base.console import notice
from runyard.base.errors import RunyardError, UserError
from runyard.base.files import write_atomic
from runyard.launch.project.recorded_secrets import learn_secrets
from runyard.launch.ssh import manage, mirror, transfer
from runyard.launch.ssh.connection import LinkError
from runyard.launch.ssh.environments import environment_for
from runyard.launch.ssh.installation import builds_environments
from runyard.launch.ssh.messages import (
    Done,
    Environment,
    Fork,
    Numbers,
    Pending,
    Prepare,
    Receipt,
    Reserve,
    Resume,
    Start,
    Submit,
)
from runyard.launch.ssh.paths import Paths
from runyard.launch.ssh.session import Session, session
from runyard.launch.ssh.shipment import Shipment, runs_named_by
from runyard.launch.submit.pending import PendingJobs
from runyard.launch.submit.recorded_job import recall
from runyard.launch.submit.resume import ResumeOptions
from runyard.launch.submit.run import pending_in_order
from runyard.launch.submit.submission import Submission
from runyard.plan.mounts import lacking_mounts
from runyard.plan.overrides import Override
from runyard.plan.planner import Plan
from runyard.spec.secret_files import entries_of
from runyard.spec.secrets import MARKER
from runyard.spec.target import Target
from runyard.spec.values import assign, plain, to_json
from runyard.store.home import Home
from runyard.store.remote_homes import RemoteHome
from runyard.store.run import Attempt, Run
from runyard.store.status import LIVE, state_of
from runyard.store.sweeps import Sweep

Order = Start | Resume | Fork


def start(submission: Submission, plan: Plan, *, again: bool, in_place: bool) -> None:
    # What is to be mounted may be on the other machine, which looks for it.
    sources = (
        replace(job, mounts={path: one})
        for job in plan.jobs
        for path, one in job.mounts.items()
        if one.source
    )
    elsewhere = {problem for job in sources for problem in lacking_mounts(job)}
    plan.missing = [item for item in plan.missing if item not in elsewhere]
    in_order = pending_in_order(submission, plan, again=again)
    shipment, items = Shipment(submission), []
    for pending in in_order:
        for job in pending.group.jobs:
            if in_place and job.directory != str(submission.home.path):
                raise UserError(f"--in-place runs in this machine's folder, not on {submission.target.name}.")
            shipment.add_job(job, pending.file)
        needs = {
            name: [need if isinstance(need, int) else -1 - in_order.index(need) for need in found]
            for name, found in pending.needs.items()
        }
        for run in submission.home.existing(one for found in needs.values() for one in found if one > 0):
            shipment.add_run(run)
        group = pending.group
        stored = (group.blueprint.to_json(), to_json(group.trials))
        items.append(Pending(*stored, group.jobs, pending.file, pending.reuses, needs))
    _send(submission, shipment, Start(items, in_place))


def resume(
    submission: Submission,
    runs: list[Run],
    sweeps: list[Sweep],
    options: ResumeOptions,
    max_trials: int | None,
    added: Sequence[str],
) -> None:
    shipment = Shipment(submission)
    for run in (*runs, *(run for sweep in sweeps for run in submission.home.existing(sweep.record().runs))):
        _add_recorded(submission, shipment, run, options.overrides, options.current_code)
    order = Resume(
        runs=[run.id for run in runs],
        sweeps=[sweep.number for sweep in sweeps],
        overrides=_listed(options.overrides),
        current_code=options.current_code,
        force=options.force,
        max_trials=max_trials,
        added=list(added),
    )
    _send(submission, shipment, order, sweeps)


def fork(
    submission: Submission,
    parent: Run,
    overrides: Sequence[Override],
    words: list[str],
    *,
    at: str | None,
    current_code: bool,
    with_files: bool,
) -> None:
    shipment, words = Shipment(submission), submission.secrets.conceal(words)
    named = [Override(f"word {place}", word) for place, word in enumerate(words)]
    _add_recorded(submission, shipment, parent, [*overrides, *named], current_code)
    _send(submission, shipment, Fork(parent.id, _listed(overrides), words, at, current_code, with_files))


def bring_named_runs(home: Home, in_order: list[PendingJobs]) -> None:
    """For jobs that start from this machine, and read the files of runs that are on another."""
    named = [
        run for pending in in_order for job in pending.group.jobs for run in runs_named_by(job, home).values()
    ]
    needs = (need for pending in in_order for found in pending.needs.values() for need in found)
    manage.bring_home(
        home.existing({*(run.id for run in named), *(one for one in needs if isinstance(one, int))})
    )


def _listed(overrides: Sequence[Override]) -> list[tuple[str, Any]]:
    return [(item.key, to_json(item.value)) for item in overrides]


def _add_recorded(
    submission: Submission, shipment: Shipment, run: Run, overrides: Sequence[Override], current_code: bool
) -> None:
    """The other machine applies the overrides. Here they only show which paths and runs are named."""
    record = recall(run, submission.secrets)
    learn_secrets(run, record.code, submission.secrets, record.file)
    config = record.job.config
    for item in overrides:
        value = plain(item.value)
        is_path = isinstance(value, str) and value and os.path.exists(os.path.expanduser(value))
        path = os.path.abspath(os.path.expanduser(value)) if is_path else value
        config = assign(config, item.key.removeprefix("config."), path)
    shipment.add_job(record.job.but(config=config), record.file, None if current_code else record.code)
    shipment.add_run(run)
    shipment.add_needs(run)


def _send(submission: Submission, shipment: Shipment, order: Order, sweeps: Sequence[Sweep] = ()) -> None:
    home, target = submission.home, submission.target
    launcher = submission.launcher()
    remote = RemoteHome.of(home.path, target)
    remote.create(target)
    environment = None
    if builds_environments(target):
        environment = _environment(shipment, target)
    secrets, env = _variables(submission, shipment, order)
    try:
        manage.bring_home(list(shipment.runs.values()), unless_on=remote)
        with (
            remote.turn("submit"),
            session(remote, target, environment=environment.name if environment else "") as link,
        ):
            paths = Paths(link.base, str(home.path), shipment.moved)
            shipment.send(link, paths)
            shipment.report_left_out()
            _copy_runs(link, shipment, sweeps, paths)
            cwd = paths.far(os.getcwd())
            if environment is not None:
                environment.importable = list(map(paths.far, environment.importable))
            current = {code.root: str(code.snapshot) for code, _ in shipment.captured.values()}
            folders = [cwd, *map(paths.far, shipment.folders)]
            link.ask(Prepare(current, shipment.recorded, folders, environment), Done)
            remote.remember(target, link.base)
            captured = {
                paths.far(folder): (paths.outward(code), patch)
                for folder, (code, patch) in shipment.captured.items()
            }
            request = Submit("", paths.outward(order), target, cwd, captured, shipment.meanings, {}, {})
            receipt = _once(
                remote, request, lambda token: _exchange(link, home, request, token, secrets, env)
            )
    finally:
        launcher.retire()
    if receipt.is_repeat:
        notice(f"{target.name} had this submission before the link was cut, so it is not repeated.")
    submission.add_attempts(Attempt(Run(home.path / str(run)), number) for run, number in receipt.attempts)
    submission.add_runs(home.existing(receipt.runs))
    submission.watch(home.existing(receipt.watched))
    for number in receipt.sweeps:
        submission.add_sweep(Sweep(home.path, number))


def _environment(shipment: Shipment, target: Target) -> Environment | None:
    """A submission has one, so jobs whose projects ask for different ones cannot go together."""
    found = [
        environment_for(shipment.jobs, code, directory, shipment.store, target)
        for (_, directory), code in shipment.codes.items()
    ]
    own = {one.name: one for one in found if one is not None and one.file is not None}
    if len(own) > 1:
        raise UserError(
            f"these jobs have different requirements, so each needs its own environment on {target.name}. "
            "Run or resume them one at a time."
        )
    return next(iter(own.values()), found[0] if found else None)


def _once(remote: RemoteHome, request: Submit, exchange: Callable[[str], Receipt]) -> Receipt:
    """The token is kept until there is an answer, so the same command after a cut is the same submission."""
    digest = hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()[:20]
    note = remote.path / f"unanswered-{digest}"
    if not note.exists():
        write_atomic(note, os.urandom(8).hex().encode())
    try:
        receipt = exchange(note.read_text())
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        notice(
            f"{request.target.name} may have queued the runs: `runyard ls` shows them once it answers. "
            "The same command again finds them, and queues nothing twice."
        )
        raise
    except RunyardError as error:
        if not isinstance(error, LinkError):
            note.unlink()
        raise
    note.unlink()
    return receipt


def _exchange(
    link: Session, home: Home, request: Submit, token: str, secrets: dict[str, str], env: dict[str, str]
) -> Receipt:
    link.channel.send(replace(request, token=token, secrets=secrets, env=env))
    while isinstance(answer := link.receive(), Reserve):
        numbers = _reserve(home, answer)
        # Before the other machine can make them, so that no run there is ever unknown here.
        link.remote.open([*answer.again, *(f"s{one}" if answer.sweeps else one for one in numbers)])
        link.channel.send(Numbers(numbers))
    assert isinstance(answer, Receipt), answer
    unseen = [number for number in answer.runs if not home.numbered(number)]
    mirror.update(link, [*unseen, *answer.watched, *(f"s{number}" for number in answer.sweeps)])
    return answer


def _reserve(home: Home, request: Reserve) -> list[int]:
    numbers: list[int] = []
    while missing := request.runs + request.sweeps - len(numbers):
        fresh = home.reserve_runs(missing) if request.runs else [home.create_sweep().number]
        numbers += [number for number in fresh if number > request.above]
    return numbers


def _copy_runs(link: Session, shipment: Shipment, sweeps: Sequence[Sweep], paths: Paths) -> None:
    """Those that the jobs continue or read, and that last ran elsewhere."""
    remote, runs = link.remote, list(shipment.runs.values())
    if any(remote.is_open(run) and RemoteHome.holding(run.latest()) != remote for run in runs):
        mirror.update(link)  # it may have gone on there, as the link was cut
    for run in runs:
        if RemoteHome.holding(run.latest()) != remote:
            if (status := state_of(run).status) in LIVE:
                raise UserError(
                    f"run {run.id} is still {status} elsewhere, so it cannot go to {link.target.name}. "
                    "Wait for it, or cancel it."
                )
            transfer.push(link, run, shipment.moved)
    for sweep in sweeps:
        transfer.push_sweep(link, sweep, paths)


def _variables(
    submission: Submission, shipment: Shipment, order: Order
) -> tuple[dict[str, str], dict[str, str]]:
    """The secrets that the jobs name, and the variables that they or the target do. No others leave."""
    secrets, target = submission.secrets, submission.target
    holder = [shipment.jobs, order]
    secrets.unresolved(holder)
    names = set(MARKER.findall(msgspec.json.encode(holder).decode()))
    roots = {*shipment.recorded, *(code.root for code, _ in shipment.captured.values())}
    known = {name: value for root in roots for name, value in entries_of(Path(root, ".env"))} | dict(
        os.environ
    )
    if unset := [name for name in target.ssh.send_env if name not in known]:
        notice(f"warning: {', '.join(unset)} of the target's `send_env` is not set here.")
    entries = (entry for job in shipment.jobs for entry in (*(job.inputs or ()), *job.notify))
    inputs = (re.findall(r"^\$\{?(\w+)\}?$", entry) for entry in entries)
    wanted = {*target.ssh.send_env, *(name for found in inputs for name in found)}
    env = {name: known[name] for name in wanted if name in known}
    return {name: secrets.values[name] for name in names if name in secrets.values}, env
