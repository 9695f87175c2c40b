"""BLEU, perplexity and the test for copying, from the translations of a whole split."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from runyard.base.console import notice
from runyard.recipes.umt.datasets import DataSet
from runyard.recipes.umt.directions import Route
from runyard.recipes.umt.texts import SPECIAL_TOKENS, UNKNOWN, Text, lines_of
from runyard.recipes.umt.vocabulary import Vocabulary
from runyard.recipes.umt.words import join_pieces

if TYPE_CHECKING:
    from sacrebleu.metrics.bleu import BLEU

Words = Sequence[str]

_MOSTLY_COPIES = 50


@dataclass(frozen=True)
class Translated:
    """A route's results on a whole data set, in the set's order."""

    route: Route
    data: DataSet
    first: list[list[int]]  # into the route's second language
    last: list[list[int]]
    loss: float  # summed
    pieces: float


def tokenized_bleu(hypotheses: Sequence[Words], references: Sequence[Words]) -> float:
    """As Moses' multi-bleu.perl: of the whole corpus, unsmoothed, case-sensitive, with two decimals."""
    lines = ([" ".join(words) for words in sentences] for sentences in (hypotheses, references))
    return round(_unsmoothed_bleu().corpus_score(next(lines), [next(lines)]).score, 2)


def score(results: Sequence[Translated], vocabulary: Vocabulary) -> dict[str, float]:
    """`bleu` and `loss` are over the translations. With round trips alone, `loss` is over those."""
    from sacrebleu.metrics.bleu import BLEU

    sacrebleu, metrics = BLEU(lowercase=vocabulary.lowercase, force=True), {}
    for result in results:
        name, language, data = "_".join(result.route), result.route[-1], result.data
        hypotheses = [vocabulary.words(ids, language) for ids in result.last]
        references = _words(data.texts[-1], data, vocabulary)
        metrics[f"bleu_{name}"] = tokenized_bleu(hypotheses, references)
        if len(result.route) == 2:
            texts = [vocabulary.detokenize(words, language) for words in hypotheses]
            originals = _original_lines(data, references, vocabulary)
            metrics[f"sacrebleu_{name}"] = round(sacrebleu.corpus_score(texts, [originals]).score, 2)
        metrics[f"ppl_{name}"] = math.exp(min(700, result.loss / result.pieces))
    direct = [result for result in results if len(result.route) == 2]
    for result in {result.route[:2]: result for result in (*results, *direct)}.values():
        metrics["_".join(("copying", *result.route[:2]))] = _copying(result, vocabulary)
    means = {
        "loss": sum(each.loss for each in direct or results) / sum(each.pieces for each in direct or results)
    }
    if direct:
        notice(f"sacreBLEU signature: {sacrebleu.get_signature()}")
        means["bleu"] = fmean(metrics["_".join(("bleu", *result.route))] for result in direct)
    return means | metrics


def copying_warnings(metrics: Mapping[str, float], languages: Sequence[str]) -> list[str]:
    return [
        f"from {source} to {target} the model mostly copies its input (BLEU {copied:.0f} against it), so its "
        "round trips say nothing. Cross-lingual embeddings, more noise and "
        "objectives.pivot.word_by_word_steps all work against that."
        for source, target in itertools.permutations(languages, 2)
        if (copied := metrics.get(f"copying_{source}_{target}", 0)) > _MOSTLY_COPIES
    ]


def _copying(result: Translated, vocabulary: Vocabulary) -> float:
    """BLEU against the input, beyond what the references have, since two languages may be much alike."""
    data, target = result.data, result.route[1]
    inputs = _words(data.texts[0], data, vocabulary)
    copied = tokenized_bleu([vocabulary.words(ids, target) for ids in result.first], inputs)
    if result.route[-1] != target:
        return copied
    return max(0, round(copied - tokenized_bleu(_words(data.texts[-1], data, vocabulary), inputs), 2))


def _words(text: Text, data: DataSet, vocabulary: Vocabulary) -> list[Words]:
    """A word that was lost to `<unk>` is spelled so that it never matches."""
    unknown, sentences = SPECIAL_TOKENS[UNKNOWN], []
    for line in data.lines:
        words = [f"<{word}>" if word == unknown else word for word in text.words_of(line)]
        sentences.append(join_pieces([word.lower() for word in words] if vocabulary.lowercase else words))
    return list(sentences)


def _original_lines(data: DataSet, references: Sequence[Words], vocabulary: Vocabulary) -> list[str]:
    text = data.texts[-1]
    if vocabulary.kind == "pieces":
        return [vocabulary.detokenize(words, text.language) for words in references]
    wanted = set(data.lines.tolist())
    lines = {number: line for number, line in enumerate(lines_of(text.corpus)) if number in wanted}
    return [lines[number] for number in data.lines]


@functools.cache
def _unsmoothed_bleu() -> "BLEU":
    from sacrebleu.metrics.bleu import BLEU

    return BLEU(tokenize="none", smooth_method="none", force=True)
