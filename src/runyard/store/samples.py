"""What a model produced during training, by step: texts and pictures. Plain files, to open in any viewer."""

import contextlib
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from runyard.base.errors import UserError
from runyard.base.files import write_atomic
from runyard.spec.secrets import Secrets
from runyard.store.metrics import step_limits
from runyard.store.run import Attempt, Run

_FOLDER = "samples"
_NAME = re.compile(r"\w[\w.+-]{0,99}")
_STORED = re.compile(rf"step-(\d+)-({_NAME.pattern})\.(txt|png)")
_PNG = b"\x89PNG\r\n\x1a\n"
_MOST_SAMPLES = 10_000  # of a script's, in one attempt
_MOST_BYTES = 2 << 30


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


class SampleWriter:
    """For what a script logs, under any name, and pictures in any format."""

    def __init__(self, attempt: Attempt, secrets: Secrets, say: Callable[[str], None]) -> None:
        self._attempt, self._secrets, self._say = attempt, secrets, say
        self._count = self._bytes = 0

    def write(self, step: int, name: str, content: str | bytes) -> bool:
        """False for bytes that are no picture."""
        if self._count >= _MOST_SAMPLES or self._bytes >= _MOST_BYTES:
            self._say(f"warning: samples past the first {_MOST_SAMPLES:,}, or past 2 GB, are not kept")
            return True
        stored = self._secrets.conceal(content) if isinstance(content, str) else _as_png(content)
        if stored is None:
            return False
        self._count, self._bytes = self._count + 1, self._bytes + len(stored)
        name = re.sub(r"[^\w.+-]+", "_", self._secrets.scrub(name).replace("/", ".")).lstrip(".+-")
        name = name.encode()[:100].decode(errors="ignore") or "sample"
        write_samples(self._attempt, step, {name: stored})
        return True


def _as_png(content: bytes) -> bytes | None:
    if content.startswith(_PNG):
        return content
    from PIL import Image

    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        picture = Image.open(io.BytesIO(content), formats=("JPEG", "GIF", "BMP", "WEBP"))
        picture.convert("RGBA").save(converted := io.BytesIO(), format="PNG")
        return converted.getvalue()
    return None


def samples(run: Run) -> list[Sample]:
    """By step and name, without those past a later resume point."""
    attempts, found = run.attempts(), {}
    for attempt, limit in zip(attempts, step_limits(attempts), strict=True):
        for path in (attempt.path / _FOLDER).glob("step-*"):
            if (match := _STORED.fullmatch(path.name)) and int(match[1]) <= limit:
                found[int(match[1]), match[2]] = path
    return [Sample(step, name, path) for (step, name), path in sorted(found.items())]
