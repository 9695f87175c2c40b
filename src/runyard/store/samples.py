"""What a model produced during training, by step: texts and pictures. Plain files, to open in any viewer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.store.run import Attempt, Run, counted_steps

_FOLDER = "samples"
_NAME = re.compile(r"\w[\w.+-]{0,99}")
_STORED = re.compile(rf"step-(\d+)-({_NAME.pattern})\.(txt|png)")


@dataclass(frozen=True)
class Sample:
    step: int
    name: str
    path: Path

    @property
    def is_picture(self) -> bool:
        return self.path.suffix == ".png"


def write_samples(attempt: Attempt, step: int, named: Mapping[str, str | bytes]) -> None:
    """Each value is a text, or the bytes of a PNG file."""
    for name, content in named.items():
        if not _NAME.fullmatch(name):
            raise UserError(
                f"the sample name {name!r} must be up to 100 letters, digits, '.', '+', '-' or '_'."
            )
        suffix, data = (
            ("txt", content.encode(errors="replace")) if isinstance(content, str) else ("png", content)
        )
        (attempt.path / _FOLDER).mkdir(exist_ok=True)
        write_atomic(attempt.path / _FOLDER / f"step-{step:08d}-{name}.{suffix}", data)


def samples(run: Run) -> list[Sample]:
    """By step and name, without those past a later resume point."""
    attempts, found = run.attempts(), {}
    for attempt, limit in zip(attempts, counted_steps(attempts), strict=True):
        for path in (attempt.path / _FOLDER).glob("step-*"):
            if (match := _STORED.fullmatch(path.name)) and int(match[1]) <= limit:
                found[int(match[1]), match[2]] = path
    return [Sample(step, name, path) for (step, name), path in sorted(found.items())]
