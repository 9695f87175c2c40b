"""The paths that a job names, and fingerprints of the inputs that it declares.

An input is read whole at the first submission and after any of its files is written to; otherwise it is only
listed. An entry that matches nothing is refused, unless a need or another machine may supply it.
"""

import functools
import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.places import cache_dir, is_url
from runyard.data.digests import digest_of_files
from runyard.spec.job import Job
from runyard.spec.secret_files import is_secret_file
from runyard.spec.secrets import is_secret_variable
from runyard.spec.template import command_of, env_of, render_text, words_of
from runyard.spec.values import flatten

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def named_paths(job: Job) -> list[str]:
    """The existing paths among a job's arguments, settings and variables, made absolute."""
    words = words_of(command_of(job))[0 if isinstance(job.command, str) else 1 :]
    values = [
        item
        for value in flatten(job.config).values()
        for item in (value if isinstance(value, list) else [value])
    ]
    texts = [*words, *env_of(job).values(), *(value for value in values if isinstance(value, str))]
    candidates = {part for text in texts for part in (text, *re.split(r"[\s=,;'\"()<>|&]+", text)) if part}
    paths = {os.path.normpath(os.path.join(job.directory, part)) for part in candidates if len(part) < 4096}
    return sorted(path for path in paths if os.path.exists(path))


class Fingerprints:
    """Remembers each path's fingerprint, since a sweep's trials share most of their inputs."""

    def __init__(self, home: Path) -> None:
        self._never = {os.path.realpath(home), os.path.realpath(cache_dir())}
        self._known: dict[tuple[str, str], str] = {}

    def of_inputs(self, job: Job) -> dict[str, str]:
        """For each of `inputs` and each read-only mount. That of a path which is not there is empty.

        Nothing is looked at for a job that declares no inputs.
        """
        if job.inputs is None:
            return {}
        variables, config = {**os.environ, **env_of(job)}, job.spelled_config()
        found = {}
        for entry in (render_text(template, config) for template in job.inputs):
            if is_url(entry):
                raise UserError("`inputs` takes paths, globs and $NAME, not URLs. Name the downloaded file.")
            if variable := _VARIABLE.fullmatch(entry):
                name = variable[1] or variable[2]
                found[entry] = self._of_variable(job, name, variables.get(name))
            else:
                path = _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), entry)
                found[entry] = self._of_path(job, path)
        for mount in job.mounts.values():
            if mount.source and not mount.writable:
                path = os.path.normpath(os.path.join(mount.source, mount.subpath or ""))
                found[path] = self._of_path(job, path)
        return found

    def _of_variable(self, job: Job, name: str, value: str | None) -> str:
        """Its value and, if that is a path such as the data's, what is there."""
        place = os.path.join(job.directory, value) if value else ""
        contents = self._of_path(job, place) if os.path.isfile(place) or os.path.isdir(place) else ""
        inherited = None if name in job.env else value  # the job's own variables are among its settings
        return _shortened(ascii((inherited, contents)), is_secret=is_secret_variable(name))

    def _of_path(self, job: Job, path: str) -> str:
        key = (job.directory, path)
        if key not in self._known:
            base, pattern = Path(job.directory), os.path.expanduser(path)
            if (base / pattern).exists():  # a real name may hold [ or *
                matches = {"": base / pattern}
            else:
                matches = {name: base / name for name in glob.glob(pattern, root_dir=base, recursive=True)}
            files = dict(pair for name, match in matches.items() for pair in self._files_at(match, name))
            is_secret = any(is_secret_file(file.name) for file in files.values())
            self._known[key] = _shortened(digest_of_files(files), is_secret=is_secret) if matches else ""
        return self._known[key]

    def _files_at(self, path: Path, name: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, Path]]:
        """Links are followed, as the job follows them."""
        if path.is_file():
            yield name, path
        elif path.is_dir():
            real = os.path.realpath(path)
            if real in above or real in self._never or path.name == "__pycache__":
                return
            try:
                children = os.listdir(path)
            except OSError as error:
                raise UserError(f"cannot read the input {path}: {error.strerror}.") from None
            for child in children:
                yield from self._files_at(path / child, f"{name}/{child}", (*above, real))
        elif path.exists() and not above:
            raise UserError(f"the input {path} is a pipe or a device, whose contents cannot be compared.")


def _shortened(text: str, *, is_secret: bool) -> str:
    return secret_fingerprint(text) if is_secret else hashlib.sha256(text.encode()).hexdigest()[:20]


@functools.cache
def secret_fingerprint(text: str) -> str:
    """A slow hash, so that a record is no quick test of guesses at a password."""
    return hashlib.scrypt(text.encode(), salt=b"runyard input", n=1 << 14, r=8, p=1, dklen=10).hex()
