"""Leads a Python that reaches the project by its absolute path to the run's copy of it.

That is how `pip install -e`, `sys.path.append`, `os.chdir` and a script's `python /path/t.py` get there.
Like the hook that imports it, this runs in any version of Python and any environment.
"""

import os
import sys

from runyard_imports import after_import

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_COPY = os.environ["RUNYARD_PROJECT_COPY"]
_ROOT = os.environ["RUNYARD_PROJECT"]  # with no link in its path
_RUNS = os.environ["RUNYARD_PROJECT_RUNS"]  # likewise; it is often inside the project
_change_folder, _system = os.chdir, os.system


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _copy_of(path: str) -> str:
    """The same path if it is not the project's, or if the run has nothing of its own there."""
    if not os.path.isabs(path) or path == os.path.dirname(__file__):
        return path
    if sys.prefix != _ROOT and _is_within(path, sys.prefix):  # an environment in the project
        return path
    if os.path.basename(path) == "site-packages":  # of the one that the run's own stands in for
        return path
    real = os.path.realpath(path)
    if not _is_within(real, _ROOT) or (_is_within(real, _RUNS) and not _is_within(_ROOT, _RUNS)):
        return path
    candidate = os.path.normpath(os.path.join(_COPY, os.path.relpath(real, _ROOT)))
    exists = os.path.exists(candidate) or os.path.exists(candidate + ".py")
    # A shared folder leads back to the original.
    return candidate if exists and os.path.realpath(candidate) != real else path


def _path_hook(entry: str) -> "Any":
    mirror = _copy_of(entry)
    if mirror != entry:
        for hook in [other for other in sys.path_hooks if other is not _path_hook]:
            try:
                return hook(mirror)
            except ImportError:
                continue
    raise ImportError(entry)


def _own(installed: str) -> str:
    """After `pip install -e .` in an earlier job, the environment leads to that run's copy."""
    run, found, inside = os.path.realpath(installed).partition(f"{os.sep}tree{_ROOT}")
    is_anothers = found and os.path.dirname(run) == _RUNS and inside[:1] in ("", os.sep)
    return _COPY + inside if is_anothers and "site-packages" not in inside else _copy_of(installed)


def _redirect_imports() -> None:
    sys.path_hooks.insert(0, _path_hook)
    asked = os.environ.get("PYTHONPATH", "").split(os.pathsep)  # which may name another run's files
    sys.path[:] = [entry and (_copy_of(entry) if entry in asked else _own(entry)) for entry in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # the finders that setuptools installs
            mapping, namespaces = getattr(module, "MAPPING", {}), getattr(module, "NAMESPACES", {})
            mapping.update({package: _own(path) for package, path in mapping.items()})
            namespaces.update({package: list(map(_own, paths)) for package, paths in namespaces.items()})


def _copy_of_folder(real: str) -> "str | None":
    """Only a folder of code has one. A folder of data or results is used as its absolute path says."""
    listing = os.environ.get("RUNYARD_PROJECT_FOLDERS", "")
    if not (_is_within(real, _ROOT) and os.path.exists(listing)):
        return None
    with open(listing, "rb") as file:
        is_code = os.fsencode(real[len(_ROOT) :]) in file.read().splitlines()
    return _COPY + real[len(_ROOT) :] if is_code else None


def _copy_of_current() -> "str | None":
    try:
        return _copy_of_folder(os.getcwd())
    except OSError:  # it has been removed
        return None


def _leave_the_original() -> None:
    copy = _copy_of_current()
    if copy is not None:
        _change_folder(copy)


def chdir(path: "Any") -> None:
    _change_folder(path)
    _leave_the_original()


def _start_again_in_the_copy() -> None:
    """Python has already chosen its script."""
    given = getattr(sys, "argv", [""])
    if given[0] == "-m":
        _leave_the_original()
    elif given[0][:1] not in ("", "-"):
        script = os.path.realpath(given[0])
        if _copy_of(script) != script:
            _leave_the_original()
            os.execv(sys.executable, [sys.executable, *_options(len(given)), _copy_of(script), *given[1:]])


def _options(others: int) -> "list[str]":
    """The interpreter's own, which precede that many other words."""
    if sys.version_info >= (3, 10):  # noqa: UP036
        return sys.orig_argv[1:-others]
    import subprocess

    return subprocess._args_from_interpreter_flags()


def _with_startup(command: "Any") -> "Any":
    """`sh` reads no file at its start, so a text that changes folder is told to."""
    if isinstance(command, str) and "cd " in command and "RUNYARD_PROJECT_FOLDERS" in os.environ:
        return f'[ -z "${{RUNYARD_HOOK-}}" ] || . "$RUNYARD_HOOK/startup.sh"; {command}'
    return command


def system(command: "Any") -> int:
    return _system(_with_startup(command))


def _wrap_subprocess(module: "Any") -> None:
    import functools

    start = module.Popen.__init__

    @functools.wraps(start)
    def start_in_the_copy(process: "Any", args: "Any", *more: "Any", **options: "Any") -> None:
        if options.get("shell") and options.get("cwd") is not None:
            options["cwd"] = _copy_of_folder(os.path.realpath(os.fsdecode(options["cwd"]))) or options["cwd"]
        start(process, _with_startup(args) if options.get("shell") else args, *more, **options)
        process.args = args

    module.Popen.__init__ = start_in_the_copy


def install() -> None:
    _start_again_in_the_copy()
    _redirect_imports()
    if _copy_of_current() is not None:
        return  # a tool that was sent there, such as the build step of `pip install -e`
    os.chdir, os.system = chdir, system
    after_import("subprocess", _wrap_subprocess)
    os.supports_fd.add(chdir)
