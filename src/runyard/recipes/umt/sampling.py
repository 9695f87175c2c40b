"""`runyard sample`: translates a prompt, a file or standard input, line by line."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.order import derive_seed
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.texts import UNKNOWN
from runyard.recipes.umt.vocabulary import Vocabulary
from runyard.train.sampling import SampleOptions, input_lines, option

if TYPE_CHECKING:
    from runyard.recipes.umt.model import Translator

_MOST_PIECES = 1000
_BATCH_PIECES = 2048  # of the sources, over all beams


@dataclass(frozen=True, kw_only=True)
class TranslationOptions(SampleOptions):
    source: str | None = option(None, "The language of the input.", flag="--from")
    target: str | None = option(None, "The language to translate into.", flag="--to")
    prompt: str | None = option(None, "The text to translate, one sentence a line.")
    input: Path | None = option(None, "A file of sentences; - or nothing is standard input.")
    beam_size: int | None = option(None, "1 is greedy. [default: the run's]", type=click.IntRange(1, 1000))
    length_penalty: float | None = option(
        None, "A beam's score is divided by its length to this power.", type=click.FloatRange(-10, 10)
    )
    length: int | None = option(
        None, "The most pieces in a translation.", type=click.IntRange(1, 2 * _MOST_PIECES)
    )
    temperature: float = option(0.0, "Above 0, words are drawn at random.", type=click.FloatRange(0))

    def __post_init__(self) -> None:
        if self.prompt is not None and self.input is not None:
            raise UserError("give --prompt or --input, not both.")
        if self.temperature and (self.beam_size or 1) > 1:
            raise UserError("--temperature and --beam-size are two ways to decode; give one.")

    def lines(self) -> list[str]:
        if self.prompt is not None:
            return self.prompt.split("\n")
        if self.input is None and sys.stdin.isatty():
            raise UserError("there is nothing to translate. Give --prompt or --input, or pipe text in.")
        return input_lines(self.input)


def translate_lines(
    model: Translator, vocabulary: Vocabulary, config: UMTConfig, options: TranslationOptions
) -> list[str]:
    """One line for each line of the input. A blank one stays blank."""
    from runyard.recipes.umt.translating import translate

    source, target = _languages(config.data.langs, options)
    beam_size = 1 if options.temperature else options.beam_size or config.decode.beam_size
    if options.length_penalty is not None and beam_size == 1:
        raise UserError("--length-penalty needs a --beam-size above 1.")
    penalty = config.decode.length_penalty if options.length_penalty is None else options.length_penalty
    decoding = config.decode.model_copy(update={"beam_size": beam_size, "length_penalty": penalty})
    sentences = _encoded(options.lines(), vocabulary, source)
    languages = config.data.langs.index(source), config.data.langs.index(target)
    waiting = sorted(
        (line for line, ids in enumerate(sentences) if ids), key=lambda line: len(sentences[line])
    )
    results = [""] * len(sentences)
    while waiting:
        size = max(1, _BATCH_PIECES // (beam_size * (len(sentences[waiting[-1]]) + 2)))
        lines, waiting[-size:] = waiting[-size:], []
        translations = translate(
            model,
            [sentences[line] for line in lines],
            languages,
            decoding,
            most_pieces=options.length,
            temperature=options.temperature,
            seed=[derive_seed(options.seed, line) for line in lines],
        )
        for line, ids in zip(lines, translations, strict=True):
            results[line] = vocabulary.detokenize(vocabulary.words(ids, target), target)
    return results


def _languages(known: list[str], options: TranslationOptions) -> tuple[str, str]:
    """Of two languages, naming one is enough."""
    named = {"--from": options.source, "--to": options.target}
    for flag, language in named.items():
        if language is not None and language not in known:
            raise UserError(f"{flag} is '{language}', but this model knows {', '.join(known)}.")
    others = [language for language in known if language not in named.values()]
    if None in named.values() and len(others) > 1:
        raise UserError(f"say what to translate, as in --from {known[0]} --to {known[1]}.")
    return options.source or others[0], options.target or others[0]


def _encoded(lines: list[str], vocabulary: Vocabulary, language: str) -> list[list[int]]:
    sentences = []
    for number, line in enumerate(lines, 1):
        if any("\ud800" <= letter <= "\udfff" for letter in line):
            raise UserError("--prompt has bytes that are not UTF-8.")
        sentences.append(vocabulary.encode(line, language))
        if len(sentences[-1]) > _MOST_PIECES:
            raise UserError(f"line {number} has over {_MOST_PIECES:,} pieces. Give one sentence a line.")
    if unknown := sum(ids.count(UNKNOWN) for ids in sentences):
        total = sum(map(len, sentences))
        notice(f"warning: the model does not know {unknown:,} of the input's {total:,} words in {language}.")
    return sentences
