"""Confidence intervals and tests over seeds. SciPy is slow to import, so it loads only when one is used."""

import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple


class Comparison(NamedTuple):
    difference: float  # of the means, less the baseline's
    low: float | None
    high: float | None
    p: float | None  # two-sided, and not corrected for the number of comparisons
    test: Literal["paired", "welch"] | None  # None where a side has a single run
    pairs: int


def margin(deviation: float, count: int, confidence: float) -> float:
    """Half the width of the mean's confidence interval, by Student's t."""
    from scipy import stats

    return float(stats.t.ppf((1 + confidence) / 2, count - 1)) * deviation / math.sqrt(count)


def compare(
    values: Mapping[str, Sequence[float]], baseline: Mapping[str, Sequence[float]], confidence: float
) -> Comparison:
    """Both are by seed, "" standing for none. Paired if two seeds or more are on both sides, else Welch's."""
    from scipy import stats

    seeds = [seed for seed in values if seed and seed in baseline]
    is_paired = len(seeds) > 1
    if is_paired:  # repeats of a seed are one observation
        ours, theirs = ([statistics.fmean(side[seed]) for seed in seeds] for side in (values, baseline))
    else:
        ours, theirs = ([value for some in side.values() for value in some] for side in (values, baseline))
    difference = statistics.fmean(ours) - statistics.fmean(theirs)
    if min(len(ours), len(theirs)) < 2:
        return Comparison(difference, None, None, None, None, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of values that are all the same
        result = (
            stats.ttest_rel(ours, theirs) if is_paired else stats.ttest_ind(ours, theirs, equal_var=False)
        )
        found = (*result.confidence_interval(confidence), result.pvalue)
    low, high, p = (float(number) if math.isfinite(number) else None for number in found)
    return Comparison(difference, low, high, p, "paired" if is_paired else "welch", len(seeds) * is_paired)
