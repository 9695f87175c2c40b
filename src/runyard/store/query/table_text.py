"""Writes a table of results as Markdown, CSV, LaTeX or plain data."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from runyard.spec.values import as_text
from runyard.store.query.results import ENDS
from runyard.store.query.seeds import RunGroup, seed_of
from runyard.store.query.statistics import Comparison
from runyard.store.query.table import Cell, Column, Row, Table
from runyard.store.query.text import cell, csv_text, visible
from runyard.store.status import Summary

Format = Literal["markdown", "csv", "latex"]

_UNFINISHED = ("queued", "running", "interrupted", "cancelled", "stopped")
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_MATH = {  # which pdflatex refuses in text
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)),
    **{"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty"},
}
_LATEX = {
    **{letter: f"$\\{name}$" for letter, name in _MATH.items()},
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end it would be read as an option
    "*": "{*}",
}


def table_text(table: Table, style: Format, *, digits: int | None = None, with_runs: bool = False) -> str:
    """`with_runs` adds a column of run numbers to Markdown. CSV always has them, and LaTeX in comments."""
    if style == "csv":
        return _csv(table)
    return _latex_table(table, digits) if style == "latex" else _markdown_table(table, digits, with_runs)


def caption(table: Table) -> str:
    """What the numbers are: which values, which spread, which direction and which test."""
    layout, cells = table.layout, [one for row in table.rows for one in row.cells]
    level = f"{layout.confidence * 100:g}% confidence interval"
    spread = f"the {level} (Student's t)" if layout.intervals else "sample standard deviation"
    runs = f"{_usual_count(table)} runs" if layout.pivot else "the runs that are done"
    sentences = [f"{table.results.taken[0].upper()}{table.results.taken[1:]}; mean ± {spread} over {runs}."]
    if layout.pivot:
        sentences.insert(0, f"{', '.join(table.metrics)} by {layout.pivot}.")
    for goal, end in ENDS.items():
        if names := dict.fromkeys(column.metric for column in table.columns if column.goal == goal):
            sentences.append(f"Best is {end} for {', '.join(names)}.")
    if table.baseline:
        tests = {one.comparison.test for one in cells if one.comparison}
        sentences.append(
            f"Differences are from {table.baseline}, with their {level} and the uncorrected p of a two-sided "
            "t-test paired by seed" + ("; unpaired is Welch's test." if "welch" in tests else ".")
        )
    return " ".join([*sentences, *table.notes])


def describe_table(table: Table) -> list[dict[str, Any]]:
    """One item for each row, or with a pivot for each row and value of it."""
    items = []
    for row in table.rows:
        parts: dict[int, dict[str, Any]] = {}
        for column, one in zip(table.columns, row.cells, strict=True):
            if one.group.runs:
                if id(one.group) not in parts:
                    parts[id(one.group)] = _describe_group(table, row, one.group)
                facts = {"goal": column.goal, "best": one.is_best, **_facts(table, one)}
                parts[id(one.group)]["metrics"][column.metric] = facts
        items += list(parts.values()) or [_describe_group(table, row, row.group)]
    return items


def _describe_group(table: Table, row: Row, group: RunGroup) -> dict[str, Any]:
    return {
        "settings": row.group.settings | group.settings,
        "at": _at(table),
        "metrics": {},
        "runs": [summary.run.id for summary in group.runs],
        "failed": _seeds(group.failed()),
        "diverged": _seeds(group.diverged(table.metrics)),
    }


def _at(table: Table) -> str:
    return "last" if table.results.best is None else f"best:{table.results.best}"


def _facts(table: Table, one: Cell) -> dict[str, Any]:
    mean, deviation, count = one.statistic or (None, None, 0)
    facts: dict[str, Any] = {"mean": mean, "std": deviation, "count": count}
    if table.layout.intervals:
        facts["low"], facts["high"] = (
            (None, None) if mean is None or one.margin is None else (mean - one.margin, mean + one.margin)
        )
    if table.baseline:
        names = ("difference", "difference_low", "difference_high", "p", "test", "pairs")
        facts |= zip(names, one.comparison or [None] * len(names), strict=True)
    return facts | {"runs": one.runs}


def _csv(table: Table) -> str:
    lines = []
    for row in table.rows:
        fields, runs = list(row.group.settings.items()), []
        for column, one in zip(table.columns, row.cells, strict=True):
            facts, name = _facts(table, one), _heading(table, column)
            runs.append((f"{name} runs", " ".join(map(str, facts.pop("runs")))))
            fields += [(f"{name} {part}", value) for part, value in facts.items()]
        failed, diverged = _seeds(row.group.failed()), _seeds(row.group.diverged(table.metrics))
        fields += [("failed", len(failed)), ("failed seeds", ", ".join(failed))]
        fields += [("unfinished", len(_unfinished(table, row.group)))]
        fields += [("diverged", len(diverged)), ("diverged seeds", ", ".join(diverged)), ("at", _at(table))]
        lines.append(fields + runs)
    return csv_text([[name for name, _ in lines[0]], *([value for _, value in line] for line in lines)])


class _Notation(NamedTuple):
    escape: Callable[[str], str]
    number: Callable[[float], str]
    plus_minus: str
    best: Callable[[str], str]


def _markdown_table(table: Table, digits: int | None, with_runs: bool) -> str:
    header, *rows = _grid(table, _Notation(_markdown, lambda value: _number(value, digits), " ± ", str))
    if with_runs:
        header.append("runs")
        for texts, row in zip(rows, table.rows, strict=True):
            texts.append(_markdown(_runs_behind(table, row)))
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    body = "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
    return f"{body}\n{_markdown(caption(table))}\n"


def _latex_table(table: Table, digits: int | None) -> str:
    def number(value: float) -> str:
        return re.sub(r"^-", "$-$", _number(value, digits))

    header, *rows = _grid(table, _Notation(_latex, number, r" $\pm$ ", lambda text: rf"\textbf{{{text}}}"))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        f"% {visible(caption(table))}",
        rf"\begin{{tabular}}{{{'l' * len(table.keys)}{'r' * (len(header) - len(table.keys))}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
    ]
    for texts, row in zip(rows, table.rows, strict=True):
        lines += [f"% runs {visible(_runs_behind(table, row))}", " & ".join(texts) + r" \\"]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _grid(table: Table, notation: _Notation) -> list[list[str]]:
    """The header and the rows. With a pivot, each cell has its own count and troubles."""
    escape, usual = notation.escape, _usual_count(table)
    counts = {} if table.layout.pivot else _count_columns(table)
    header = list(table.keys)
    for column in table.columns:
        header += [_heading(table, column), *["difference"] * bool(table.baseline)]
    lines = [[escape(text) for text in (*header, *counts)]]
    for place, row in enumerate(table.rows):
        texts = [escape("-" if value is None else as_text(value)) for value in row.group.settings.values()]
        for column, one in zip(table.columns, row.cells, strict=True):
            if table.layout.pivot:
                text = _result(one, notation, usual, _troubles(table, one.group, column.metric))
            else:
                text = _result(one, notation, int(counts["n"][place]), [])
            texts += [text, *[_difference(one, notation)] * bool(table.baseline)]
        lines.append([*texts, *(escape(column[place]) for column in counts.values())])
    return lines


def _count_columns(table: Table) -> dict[str, list[str]]:
    def listed(summaries: list[Summary]) -> str:
        return f"{len(summaries)} ({', '.join(_seeds(summaries))})" if summaries else "0"

    groups = [row.group for row in table.rows]
    always = {
        "n": [str(max((one.count for one in row.cells), default=0)) for row in table.rows],
        "failed": [listed(group.failed()) for group in groups],
    }
    if_any = {
        "diverged": [listed(group.diverged(table.metrics)) for group in groups],
        "unfinished": [str(len(_unfinished(table, group))) for group in groups],
    }
    return always | {name: texts for name, texts in if_any.items() if set(texts) != {"0"}}


def _troubles(table: Table, group: RunGroup, metric: str) -> list[str]:
    found = {
        "diverged": group.diverged([metric]),
        "failed": group.failed(),
        "unfinished": _unfinished(table, group),
    }
    return [f"{len(runs)} {word}" for word, runs in found.items() if runs]


def _unfinished(table: Table, group: RunGroup) -> list[Summary]:
    diverged = {summary.run.id for summary in group.diverged(table.metrics)}
    return [summary for summary in group.having(*_UNFINISHED) if summary.run.id not in diverged]


def _result(one: Cell, notation: _Notation, usual_count: int, remarks: list[str]) -> str:
    text = "-"
    if one.statistic is not None:
        spread = one.statistic.deviation if one.margin is None else one.margin
        numbers = [notation.number(value) for value in (one.statistic.mean, spread) if value is not None]
        text = notation.plus_minus.join(numbers)
        text = notation.best(text) if one.is_best else text
        if one.statistic.runs != usual_count:
            remarks = [f"n={one.statistic.runs}", *remarks]
    return f"{text} ({', '.join(remarks)})" if remarks else text


def _difference(one: Cell, notation: _Notation) -> str:
    found: Comparison | None = one.comparison
    if found is None:
        return "-"
    text = ("+" if found.difference > 0 else "") + notation.number(found.difference)
    if found.low is not None and found.high is not None:
        text += f" [{notation.number(found.low)}, {notation.number(found.high)}]"
    if found.p is not None:
        text += notation.escape(", p<0.001" if found.p < 0.001 else f", p={found.p:.3f}")
    if found.test == "welch":
        return f"{text} (unpaired)"
    return f"{text} ({found.pairs} pairs)" if 0 < found.pairs < one.count else text


def _heading(table: Table, column: Column) -> str:
    if not table.layout.pivot:
        return column.metric
    value = "-" if column.pivot is None else as_text(column.pivot)
    return f"{value} {column.metric}" if len(table.metrics) > 1 else value


def _usual_count(table: Table) -> int:
    counts = Counter(one.count for row in table.rows for one in row.cells if one.runs)
    return max(counts, key=lambda count: (counts[count], count), default=0)


def _runs_behind(table: Table, row: Row) -> str:
    """Once for the row if all its cells have the same runs, else for each cell."""
    listed = [", ".join(map(str, one.runs)) or "none" for one in row.cells]
    if len(set(listed)) == 1:
        return listed[0]
    pairs = zip(table.columns, listed, strict=True)
    return "; ".join(f"{_heading(table, column)}: {runs}" for column, runs in pairs)


def _seeds(summaries: list[Summary]) -> list[str]:
    return [f"seed {seed_of(one)}" if seed_of(one) else f"run {one.run.id}" for one in summaries]


def _number(value: float, digits: int | None) -> str:
    return cell(value) if digits is None else f"{value:.{digits}f}"


def _markdown(text: str) -> str:
    return re.sub(r"[\\|*`<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"\\{match[0]}", visible(text))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(letter, letter) for letter in visible(text))
    return re.sub(r"-(?=-)", "-{}", escaped)  # or `--amp` would get a dash
