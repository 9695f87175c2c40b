"""Tokenizes files once, a row at a time, into the cache, and serves their samples from there."""

import collections
import copy
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from runyard.base.errors import UserError
from runyard.base.units import count
from runyard.data.cache import cached_folder, readers_in_cache
from runyard.data.chat.messages import BadRow
from runyard.data.chat.records import record_of, rows_in
from runyard.data.chat.settings import ChatSettings, Objective
from runyard.data.chat.template import ChatTemplate
from runyard.data.chat.tokens import TOO_LONG, Dropped, Sample, Tokens, question_of, sample_of, windows
from runyard.data.digests import digest_of_files
from runyard.data.formats import DOCUMENT_FORMATS, Row, format_of
from runyard.data.holdout import content_key, held_back, share_of
from runyard.data.text import read_text

_VERSION = 2  # of the cache's layout, and of the rules that make tokens from rows
# A sample's first sequence and their number, its file and line, and its key for a split.
_SAMPLE = np.dtype([(name, "<i8") for name in ("first", "count", "file", "line", "key")])
_SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i8")])


@dataclass
class Counts:
    rows: int = 0
    cut: int = 0  # rows that were kept, but lost targets to the context
    tokens: int = 0
    targets: int = 0
    uses_template: bool = False
    formats: dict[str, int] = field(default_factory=collections.Counter)
    dropped: dict[str, list[int]] = field(default_factory=dict)  # by reason: rows, the first's file and line


class ChatData(Sequence[Sample]):
    def __init__(self, folder: Path, files: Sequence[Path], template: ChatTemplate) -> None:
        self.files, self.template = files, template
        self.counts = Counts(**json.loads((folder / "counts.json").read_bytes()))
        self._ids = np.memmap(folder / "ids", "<i4", "r")
        self._trained = np.memmap(folder / "trained", np.bool_, "r")
        self._sequences = np.memmap(folder / "sequences", _SEQUENCE, "r")
        self._samples: NDArray[Any] = np.memmap(folder / "samples", _SAMPLE, "r")

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        if isinstance(index, slice):
            return self._only(index)
        first, number, *_ = self._samples[index].item()
        spans = (slice(start, start + length) for start, length in self._sequences[first : first + number])
        return tuple(Tokens(np.array(self._ids[at], np.int64), np.array(self._trained[at])) for at in spans)

    @property
    def uses_template(self) -> bool:
        return self.counts.uses_template

    @property
    def longest(self) -> int:
        """The most tokens in any sequence of the files."""
        return int(self._sequences["length"].max())

    def place(self, index: int) -> str:
        sample = self._samples[index]
        return _place(self.files, int(sample["file"]), int(sample["line"]))

    def split(self, valid_fraction: float, *, at_end: bool = False) -> tuple[Self, Self]:
        """Training and validation samples. Rows with one prompt are on one side."""
        keys = self._samples["key"]
        if at_end:
            held = np.isin(keys, keys[len(keys) - share_of(len(keys), valid_fraction) :]) & (keys != keys[0])
        else:
            held = held_back(keys, valid_fraction)
        return self._only(~held), self._only(held)

    def summary(self) -> str:
        """One line about the files as a whole."""
        counts = self.counts
        read = f"{count(counts.rows, 'row')} of {' and '.join(counts.formats)}"
        parts = [f"{read}, with {counts.targets:,} of {counts.tokens:,} tokens trained"]
        parts += ["they are bare texts, so no chat template is used"] * (not counts.uses_template)
        parts += [f"{counts.cut:,} cut at model.context"] * bool(counts.cut)
        return "; ".join(parts + _reasons(counts, self.files))

    def facts(self) -> dict[str, Any]:
        """What `summary` says, as JSON values."""
        dropped = {reason: rows for reason, (rows, _, _) in self.counts.dropped.items()}
        return {**vars(self.counts), "dropped": dropped}

    def _only(self, selection: Any) -> Self:
        part = copy.copy(self)
        part._samples = self._samples[selection]
        return part


def load_chat(
    files: Sequence[Path], template: ChatTemplate, settings: ChatSettings, objective: Objective, context: int
) -> ChatData:
    """Refuses a malformed row with its file and line, and files that leave nothing to train on."""
    if context < 2:
        raise UserError("model.context must be at least 2.")
    contents = digest_of_files({f"{number} {format_of(file)}": file for number, file in enumerate(files)})
    key = [
        _VERSION,
        contents,
        template.identity,
        vars(settings.columns),
        settings.encoding,
        objective,
        context,
    ]
    reader = _Reader(files, template, settings, objective, context)
    fill = functools.partial(_write, reader)
    return ChatData(
        cached_folder("chat", json.dumps(key), fill, str(files[0]), readers_in_cache(files)), files, template
    )


@dataclass
class _Reader:
    files: Sequence[Path]
    template: ChatTemplate
    settings: ChatSettings
    objective: Objective
    context: int
    counts: Counts = field(default_factory=Counts)

    def __iter__(self) -> Iterator[tuple[Sample, int, int, bytes]]:
        """Each sample with its file, its line, and what decides its side of a split."""
        for file, path in enumerate(self.files):
            if format_of(path) not in DOCUMENT_FORMATS:
                yield from ((sample, file, 1, key) for sample, key in self._text_file(path))
                continue
            for row in rows_in(path, self.settings):
                self.counts.rows += 1
                try:
                    yield from ((sample, file, row.number, key) for sample, key in self._row(row))
                except BadRow as error:
                    raise UserError(f"{row.place}: {error}") from None
                except Dropped as reason:
                    self.counts.dropped.setdefault(str(reason), [0, file, row.number])[0] += 1

    def _text_file(self, path: Path) -> Iterator[tuple[Sample, bytes]]:
        if self.objective != "text" or format_of(path) != "text":
            raise UserError(
                f"{path} is not a .json, .jsonl, .csv, .tsv or .parquet file. Leave it out with a glob such "
                "as 'folder/*.jsonl' or, to train on plain text, add objective=text."
            )
        self.counts.rows += 1
        self.counts.formats["text"] += 1
        for window in windows(read_text(path, self.settings.encoding), self.template, self.context):
            yield (window,), window.ids.tobytes()

    def _row(self, row: Row) -> Iterator[tuple[Sample, bytes]]:
        record = record_of(row, self.settings.columns, self.objective)
        self.counts.formats[record.format] += 1
        if record.format == "text":
            if not record.answers[0].strip():
                raise Dropped("the text is empty")
            for window in windows(record.answers, self.template, self.context):
                yield (window,), window.ids.tobytes()
            return
        sample, is_cut = sample_of(record, self.template, self.context)
        if self.objective == "text":
            sample[-1].trained[1:] = True
            sample = sample[-1:]
        self.counts.cut += is_cut
        self.counts.uses_template |= record.is_chat
        yield sample, question_of(record)


def _write(reader: _Reader, folder: Path) -> None:
    counts, written = reader.counts, 0
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "trained").open("wb") as trained,
        (folder / "sequences").open("wb") as sequences,
        (folder / "samples").open("wb") as samples,
    ):
        for sample, file, line, key in reader:
            samples.write(np.array((written, len(sample), file, line, content_key(key)), _SAMPLE).tobytes())
            for tokens in sample:
                sequences.write(np.array((counts.tokens, len(tokens.ids)), _SEQUENCE).tobytes())
                ids.write(tokens.ids.astype("<i4").tobytes())
                trained.write(tokens.trained.tobytes())
                counts.tokens += len(tokens.ids)
                counts.targets += int(tokens.trained.sum())
            written += len(sample)
    if not written:
        reasons = "; ".join(_reasons(counts, reader.files)) or "it has no rows"
        remedy = f" Raise model.context, which is {reader.context}." * (TOO_LONG in counts.dropped)
        raise UserError(f"nothing is left to train on in {reader.files[0]}: {reasons}.{remedy}")
    (folder / "counts.json").write_text(json.dumps(vars(counts)), encoding="utf-8")


def _reasons(counts: Counts, files: Sequence[Path]) -> list[str]:
    return [
        f"{rows:,} dropped because {reason} (first at {_place(files, file, line)})"
        for reason, (rows, file, line) in counts.dropped.items()
    ]


def _place(files: Sequence[Path], file: int, line: int) -> str:
    return Row(files[file], line, {}).place
