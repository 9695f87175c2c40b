"""The scripts that put this very runyard on the other machine, and start its agent."""

import functools
import hashlib
import io
import os
import re
import shlex
import tomllib
from pathlib import Path

from runyard.base.files import walk_files
from runyard.launch.ssh.messages import GREETING
from runyard.spec.target import Target

PACKAGE = Path(__file__).parents[2]
# What planning, submitting and supervising a command import. Recipes and the readers need the others.
_FOR_COMMANDS = {
    *"click google-crc32c kingfisher-secret-scanner msgspec numpy nvidia-ml-py optuna pathspec".split(),
    *"psutil py-spy pydantic pyyaml tree-sitter tree-sitter-bash webencodings".split(),
}
_REQUIREMENT = re.compile(r"""(([\w.-]+)[^;]*)(?:;.*extra == ["']([\w-]+)["'])?""")

_START = """
fail() { printf '%s\\n' "$*" >&2; exit 1; }
say() { printf '%s%s' "$greeting" "$1"; }
{ mkdir -p -m 700 -- "$folder/$id" && cd -- "$folder" && folder=$(pwd -P); } || exit 1
source=$folder/versions/$version
export RUNYARD_CACHE=${RUNYARD_CACHE:-$folder/cache}
"""
_FIND_UV = """
uv=$(PATH=$PATH:~/.local/bin:~/.cargo/bin:$folder/tools/bin command -v uv) || {
  python3 -m pip install --quiet --target "$folder/tools" uv </dev/null >&2 ||
    fail "uv is not installed, and pip could not fetch it. Install uv, or give the target python: or setup:."
  uv=$folder/tools/bin/uv
}
export RUNYARD_UV=$uv
"""
_UNPACK = """
if [ ! -d "$source" ]; then
  mkdir -p "$folder/versions" && draft=$(mktemp -d "$source.XXXXXX") || exit 1
  say R
  tar -xzf - -C "$draft" >&2 || { rm -rf "$draft"; fail "runyard could not be unpacked in $folder."; }
  ln -sn "${draft##*/}" "$source" 2>/dev/null || rm -rf "$draft"
else
  say R; cat >/dev/null
fi
"""
_BUILD = """
if [ ! -e "$folder/envs/$tools" ]; then
  mkdir -p "$folder/envs" && draft=$(mktemp -d "$folder/envs/$tools.XXXXXX") || exit 1
  { "$uv" venv --quiet --no-project --python '>=3.11' "$draft" &&
    "$uv" pip install --quiet --python "$draft/bin/python" "${packages[@]}"; } >&2 ||
    { rm -rf "$draft"; fail "runyard's own environment will not build."; }
  ln -sn "${draft##*/}" "$folder/envs/$tools" 2>/dev/null || rm -rf "$draft"
fi
"""
_CHOOSE_BUILT = """
[ -e "$folder/envs/$tools" ] || { say E; exit; }
python=$folder/envs/$tools/bin/python
[ -z "$wanted" ] || [ ! -e "$folder/envs/$wanted" ] || python=$folder/envs/$wanted/bin/python
"""
_CHOOSE_GIVEN = """
python=$(command -v -- "$python") || fail "there is no Python at $given."
"""
# In any Python's syntax, since this is what finds out that the version does not fit.
_AGENT = """
import sys
sys.path = [entry for entry in sys.path if entry]  # it will enter the project, whose modules are not its own
if sys.version_info < (3, 11):
    sys.exit("%s is Python %d.%d, and runyard needs 3.11 or newer." % (sys.executable, *sys.version_info[:2]))
try:
    from runyard.launch.ssh.agent import main
except ImportError as error:
    import shlex
    remedy = shlex.join([sys.executable, "-m", "pip", "install", "-r", sys.argv[2] + "/requirements.txt"])
    sys.exit("%s cannot run this runyard: %s. On that machine, run: %s" % (sys.executable, error, remedy))
main()
"""


def builds_environments(target: Target) -> bool:
    return not (target.python or target.setup)


def requirements(*, computes: bool = False, extras: frozenset[str] = frozenset()) -> list[str]:
    """runyard's own, without torch unless it `computes`."""
    matches = filter(None, map(_REQUIREMENT.match, _declared()))
    wanted = {
        match[1].strip()
        for match in matches
        if (match[3] in extras if match[3] else computes or match[2].lower() in _FOR_COMMANDS)
    }
    return sorted(wanted)


def name_for(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def agent_script(target: Target, home_id: str, environment: str) -> bytes:
    """It greets with A for the agent. Else `install_script` must bring runyard (I) or its packages (E)."""
    lines = [_START, '[ -d "$source" ] || { say I; exit; }']
    if builds_environments(target):
        lines += [f"wanted={shlex.quote(environment)}", _CHOOSE_BUILT]
        lines += [_FIND_UV] if environment else []
    else:
        given = target.python or "python3"
        setup = [line.rstrip("\n") for line in target.setup]
        if setup:
            # Its variables are its own, so runyard's are put back afterwards.
            lines += [
                'set -- "$folder" "$id" "$source"',
                "cd",
                "runyard_setup() {",
                "set -e",
                *setup,
                "set +e",
            ]
            lines += ["}", "trap 'echo \"a line of the setup failed.\" >&2' EXIT"]
            lines += ["runyard_setup </dev/null >&2", "trap - EXIT", "folder=$1 id=$2 source=$3"]
        lines += [f"python={_path(given)} given={shlex.quote(given)}", _CHOOSE_GIVEN]
    lines += [
        'export PYTHONPATH="$source${PYTHONPATH:+:$PYTHONPATH}"',
        f'cd -- "$folder/$id" && exec "$python" -c {shlex.quote(_AGENT)} "$folder/$id" "$source"',
    ]
    return _script(target, home_id, lines)


def install_script(target: Target, home_id: str, *, may_build: bool) -> bytes:
    """It greets with R, reads `archive`, and greets with D when it is done."""
    lines = [_START, _UNPACK]
    if may_build and builds_environments(target):
        lines += [f"packages=({shlex.join(requirements())})", _FIND_UV, _BUILD]
    return _script(target, home_id, [*lines, "say D"])


def archive() -> bytes:
    import tarfile

    content, listed = io.BytesIO(), "\n".join([*requirements(), ""]).encode()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for path in _files():
            tar.add(path, str(path.relative_to(PACKAGE.parent)))
        header = tarfile.TarInfo("requirements.txt")
        header.size = len(listed)
        tar.addfile(header, io.BytesIO(listed))
    return content.getvalue()


def _script(target: Target, home_id: str, lines: list[str]) -> bytes:
    """In braces, so that bash has read all of it, and nothing after it, before it runs any."""
    values = {
        "id": home_id,
        "version": _version(),
        "tools": _tools(),
        "greeting": GREETING.decode(),
    }
    settings = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join(
        ["{", "cd", *settings, f"folder={_path(target.ssh.folder)}", *lines, "exit", "}\n"]
    ).encode()


def _path(text: str) -> str:
    return f"~/{shlex.quote(text[2:])}" if text.startswith("~/") else shlex.quote(text)


@functools.cache
def _declared() -> list[str]:
    """As a package's metadata has them. That of an editable install is as old as the install."""
    if PACKAGE.parent.name != "src":
        import importlib.metadata

        return importlib.metadata.requires("runyard") or []
    project = tomllib.loads((PACKAGE.parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"].items()
    return [*project["dependencies"], *(f"{one}; extra == '{name}'" for name, own in extras for one in own)]


@functools.cache
def _tools() -> str:
    return name_for(requirements())


@functools.cache
def _files() -> list[Path]:
    return [path for path in walk_files(PACKAGE) if path.parent.name != "__pycache__"]


@functools.cache
def _version() -> str:
    """By content, since a checkout changes while its version number does not."""
    digest = hashlib.sha256()
    for path in _files():
        digest.update(os.fsencode(str(path)[len(str(PACKAGE)) :]) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]
