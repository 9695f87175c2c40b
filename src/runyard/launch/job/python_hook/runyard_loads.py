"""Notes which Python this is, and the files of code that it loads. `supervisor/python_watch.py` reads it.

Like the hook that imports it, this runs in any version of Python and any environment.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.join(os.environ["RUNYARD_WATCH"], "pythons")
_HOOK = os.path.dirname(__file__)
_STANDARD = os.path.dirname(os.__file__) + os.sep
_PRIME = 2**107 - 1
_infos: dict[str, list[str]] = {}  # the packages' metadata folders in each folder
_install_times: dict[str, int] = {}
_thresholds: dict[str, int] = {}  # by installed package: a file that is newer has been edited by hand


def _note(**facts: Any) -> None:
    """Named by its content, so that a thousand equal processes leave one note."""
    line = ascii(facts).encode()
    path = os.path.join(_FOLDER, str(int.from_bytes(line, "big") % _PRIME))
    if not os.path.exists(path):
        draft = f"{path}.{os.getpid()}"
        with open(draft, "wb") as file:
            file.write(line)
        os.rename(draft, path)


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _infos_in(folder: str) -> list[str]:
    _infos[folder] = sorted(name for name in os.listdir(folder) if name.endswith("-info"))
    return _infos[folder]


def _package_of(name: str, path: str) -> str | None:
    """The top package's folder, or the module itself. None for what a compiler loads from its cache."""
    if name == "__main__":
        return None if os.path.dirname(path) == os.path.dirname(sys.executable) else path
    parts, (folder, file) = name.split("."), os.path.split(path)
    stem = file.partition(".")[0]
    if stem != "__init__":
        if stem != parts.pop():
            return None
        if not parts:
            return path if file.endswith(".py") or folder in map(os.path.abspath, sys.path) else None
    # An editable install may give a package the name of another folder.
    while len(parts) > 1 and os.path.basename(folder) == parts.pop():
        folder = os.path.dirname(folder)
    return folder


def _installed_at(package: str) -> int:
    """When its installer wrote its metadata, which is last. Under another name, when any installer did."""
    above, _, below = package.rpartition("-packages" + os.sep)
    folder, name = f"{above}-packages", below.partition(os.sep)[0]
    infos = _infos.get(folder) or _infos_in(folder)
    own = [info for info in infos if info.lower().startswith(f"{name.lower()}-")]
    key = package if own else folder
    if key not in _install_times:
        _install_times[key] = max((_stamp(os.path.join(folder, one))[1] for one in own or infos), default=0)
    return _install_times[key]


def _loaded(name: str, path: str) -> None:
    if name.partition(".")[0] == "runyard" or path.startswith(_HOOK):
        return
    if path.startswith(_STANDARD) and "-packages" + os.sep not in path:
        return
    path = os.path.abspath(path)
    package, stamp = _package_of(name, path), _stamp(path)
    if package is None:
        return
    is_installed = "-packages" + os.sep in package
    if is_installed and package not in _thresholds:
        _thresholds[package] = 0 if os.path.islink(package) else _installed_at(package)
        _note(installed=package)
    if not is_installed or stamp[1] > _thresholds[package]:
        _note(file=path, stamp=stamp, package=package, name=name, by=sys.executable)


def _watch(loader: Any) -> None:
    """Every finder makes one of these loaders, and this adds no frame to the traceback of an import."""
    make = loader.__init__

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        make(self, *arguments, **options)
        try:  # noqa: SIM105
            _loaded(self.name, os.fsdecode(self.path))
        except Exception:  # a fault here must not change how the job runs
            pass

    loader.__init__ = __init__


def install() -> None:
    try:
        path = [entry for entry in sys.path if entry != _HOOK and os.path.isdir(entry)]
        found = [(entry, _infos_in(entry)) for entry in path]
        os.makedirs(_FOLDER, exist_ok=True)
        _note(python=sys.version.split()[0], by=sys.executable, stamp=_stamp(sys.executable), found=found)
    except OSError:
        return
    machinery = sys.modules["_frozen_importlib_external"]  # which `importlib.machinery` only names again
    for kind in ("SourceFileLoader", "SourcelessFileLoader", "ExtensionFileLoader"):
        _watch(getattr(machinery, kind))
