"""Stands in for a job's own `srun`. It is run by path, and imports nothing of runyard's.

Slurm's daemon starts tasks outside the working folder's namespace, so `step` puts `task` before their
command, and that enters it. Where there is no Slurm, `local` starts the tasks itself.
"""

import json
import os
import subprocess
import sys
import time

SELF = [sys.executable, "-I", "-S", __file__]
GUARD_VARIABLE = "SLURM_TASK_PROLOG"

# These take no value, or one only after `=`.
_SWITCHES = (
    "async bcast compress consolidate-segments contiguous disable-status exact exclusive external-launcher "
    "help hold immediate interactive kill-on-bad-exit label multi-prog nice no-allocate no-kill "
    "oom-kill-step overcommit overlap oversubscribe preserve-env propagate pty quiet quit-on-interrupt "
    "reboot resv-ports send-libs spread-job spread-segments stepmgr test-only unbuffered usage "
    "use-min-nodes verbose version wait-for-children whole x11 "
    "container-entrypoint container-mount-home container-readonly container-remap-root container-writable "
    "no-container-entrypoint no-container-mount-home no-container-remap-root"
).split()
_SHORT_SWITCHES, _SHORT_OPTIONAL = "EhHlOQsuvVXZ", "IkK"
_LONG = {"D": "chdir", "n": "ntasks", "N": "nodes"}
_KEPT = ("SLURM_ARRAY_", "SLURM_SUBMIT_DIR")  # the script's, which Slurm would set to those of its own job
_ENTRY_SECONDS = 120.0


def split(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The options, by long name where it matters here, and the command."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            is_whole = bool(equals) or (name != "wait" and any(one.startswith(name) for one in _SWITCHES))
        else:
            letters = word[1:].lstrip(_SHORT_SWITCHES)
            name, value = _LONG.get(letters[:1], letters[:1]), letters[1:]
            is_whole = not letters or bool(value) or letters[0] in _SHORT_OPTIONAL
        options[name] = value if is_whole or not rest else rest.pop(0)
    return options, rest


def _step(real: str, job: str, attempt: str, *words: str) -> None:
    if os.environ.get(GUARD_VARIABLE, "").startswith(attempt):
        del os.environ[GUARD_VARIABLE]
    options, command = split(list(words))
    is_contained = any(name.startswith("container") for name in options)  # it sees only what it mounts
    if not command or is_contained or options.get("jobid", os.environ.get("SLURM_JOB_ID")) != job:
        os.execv(real, [real, *words])
    if "multi-prog" in options or "bcast" in options:
        sys.exit("runyard: the tasks of srun --multi-prog or --bcast cannot enter the working folder.")
    folder = os.path.join(_current_folder(), options.get("chdir", ""))
    kept = json.dumps({name: value for name, value in os.environ.items() if name.startswith(_KEPT)})
    before = words[: len(words) - len(command)]
    os.execv(real, [real, *before, *SELF, "task", attempt, folder, kept, *command])


def _task(attempt: str, folder: str, kept: str, *command: str) -> None:
    path = f"{attempt}/entry-{os.environ['SLURMD_NODENAME']}.json"
    deadline = time.monotonic() + _ENTRY_SECONDS
    while os.path.basename(path) not in os.listdir(attempt):  # listing passes NFS's cache by
        if time.monotonic() > deadline:
            sys.exit(f"runyard: this node's supervisor has not written {path}.")
        time.sleep(0.1)
    with open(path, encoding="utf-8") as file:
        entry = json.load(file)
    argv = [*entry["prefix"], "/bin/sh", "-c", 'cd "$0" && exec "$@"', folder, *command]
    os.execvpe(argv[0], argv, {**os.environ, **json.loads(kept), **entry["variables"]})


def _local(*words: str) -> None:
    options, command = split(list(words))
    if not command or "multi-prog" in options or options.get("nodes", "1").partition("-")[0] != "1":
        sys.exit("runyard: without Slurm, srun takes one command for one node.")
    count = options.get("ntasks") or options.get("ntasks-per-node") or os.environ.get("SLURM_NTASKS", "1")
    shared = dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), count)
    shared |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_TASKS_PER_NODE": count}
    try:
        tasks = [
            subprocess.Popen(
                command,
                cwd=options.get("chdir"),
                env={**os.environ, **shared, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)},
            )
            for rank in range(int(count))
        ]
    except (OSError, ValueError) as error:
        sys.exit(f"srun: {error}")
    codes = [task.wait() for task in tasks]
    sys.exit(max((code if code >= 0 else 128 - code for code in codes), default=0))


def _current_folder() -> str:
    """As the shell names it, since a link may have led there."""
    named = os.environ.get("PWD", "")
    return named if os.path.isdir(named) and os.path.samefile(named, os.curdir) else os.getcwd()


if __name__ == "__main__":
    import signal

    for _number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python itself ignores these
        signal.signal(_number, signal.SIG_DFL)
    if sys.argv[1] == "local":
        _local(*sys.argv[2:])
    elif sys.argv[1] == "step":
        _step(*sys.argv[2:])
    else:
        _task(*sys.argv[2:])
