"""A recipe's own options for `runyard sample`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from runyard.base.errors import UserError
from runyard.train.sampling import SampleOptions, input_lines, option


@dataclass(frozen=True, kw_only=True)
class Options(SampleOptions):
    source: str | None = option(None, flag="--from")
    degree: float = 1.0
    encode: bool = False
    plus: tuple[str, ...] = ()
    mode: Literal["near", "far"] = "near"
    file: Path | None = None


def test_fields_become_options():
    words = ["--from", "en", "--degree", "-2", "--encode", "--plus", "a", "--plus", "b", "--file", "in.txt"]
    values = {
        "source": "en",
        "degree": -2.0,
        "encode": True,
        "plus": ("a", "b"),
        "file": Path("/here/in.txt"),
    }
    assert Options.parse(words, Path("/here")) == Options(**values, given=frozenset(values))
    assert Options.parse([], Path("/here")) == Options()
    assert Options.parse(["--file", "-"], Path("/here")).file == Path("-")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--prompt a", "takes --seed, --from"),
        ("--degree nan", "finite"),
        ("--mode up", "near"),
        ("more", "extra"),
    ],
)
def test_wrong_options_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        Options.parse(words.split(), Path("/here"))


def test_input_keeps_its_empty_lines(tmp_path):
    (file := tmp_path / "in.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\nthree\r\n")
    assert input_lines(file) == ["one", "", "three"]
    with pytest.raises(UserError, match=r"cannot read .*gone\.txt"):
        input_lines(tmp_path / "gone.txt")
