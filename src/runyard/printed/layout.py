"""Works out, from the text between a line's numbers, what each number is called.

That text is the same at every step, so the answer is cached, and a long log costs little.
"""

import functools
import re
from collections import Counter
from typing import NamedTuple

from runyard.printed.names import BEST, SPLITS, Role, in_split, is_everyday, role_of, split_in, uncapitalised

COUNTERS = ("step", "batch", "epoch")
_MOST_WORDS = 5

_LEVEL = re.compile(r"\b(?:INFO|DEBUG)\b(?::[a-z_][\w.]*:(?=[A-Za-z\[]))?")  # a logger's name is no split
_NOTE = re.compile(r" ?[(\[]([A-Za-z%/]{1,10})[)\]](?=\s*[:=]|\s+$|\s*\[$)")  # `loss (val):`, `time (ms):`
_JOINT = re.compile(r"""["']?(?:\s+(?:is|was|of))?(\s*[:=]\s*|\s+|(?=\[))([\[#]\s*)?["']?$""")
_BREAK = re.compile(
    r"""[|│,;()\[\]{}<>*"'\t:=!~]|\s-+\s|^-+\s|--+(?=\s|[A-Z])|\s\s+|\.\s|\.\.+|\s/\s|[^\x00-\x7f\w]"""
)
_NAME = re.compile(r"(?:[^\W\d]|\dD)[\w/.@+-]{0,80}|\d\d?")
_FILE = re.compile(r".*\.(?:py|cc|cpp|cu|h|pt|pth|ckpt|txt|log)")
_UNIT = re.compile(
    r" ?(?:%|(?:[mµun]?s|secs?|seconds?|mins?|minutes?|[KMG]i?B|dB|\w*/(?:s|sec|it|step|batch))\b)"
)
_PLACE_IN_CODE = re.compile(r"[\w.]:[\w<>]+:$|(?:line|lineno):$")  # as loggers put before a message
_CALL = re.compile(r"[A-Za-z]\w*\((?![^()]*\))")
_RESTATES = re.compile(
    r"\b(?:sav(?:ed|ing|e)|load(?:ed|ing)|resum\w+|restor\w+|checkpoint|improv\w+|decreased|increased"
    r"|previous|expected|stopping)\b(?![\w/-]| time)",
    re.IGNORECASE,
)
_ENDS = re.compile(r"\s*$|\s*[|│,;)\]}(\[]|\t|\s\s|\s-\s|\.\s|\.$")
_NOT_ALONE = re.compile(r"\s*(?:-+>|→|=>)|[-_/:.]\w|[,/:]$|\s*[*x^] ?$| [+×÷] $|\|[ #█-▏]{2,}\|")
_EARLY_NAME = re.compile(  # `loss at step 3: 0.5`
    r"(.*\w) (?:at|after|for|in|on|of|@) ((?:epoch|step|iter|iteration|batch|episode) #?)$", re.IGNORECASE
)
_NOT_NOW = frozenset("per best max total every last next num".split())
_SPLIT_AFTER = re.compile(  # `0.5 (val)`, `0.5 on the test set`, `0.5, phase=val`
    r"(?: ?[(\[](\w+)[)\]]| on (?:the )?(\w+)(?: set| data| dataset| split)?"
    r"|[\s,|]+(?:split|phase|mode|stage)(?:=|: ?)(\w+))(?=\s*$|\s*[|,;]|\.$)"
)
_BEST = re.compile(rf"(?<!\S){BEST}(?!\S)")
_SENTENCE = re.compile(  # the words before a number
    r"\b(?:the|an?|his|her|their|my|your|its|each) [a-z' ]+$|[a-z] [a-z]+ (?:is|was|of) $", re.IGNORECASE
)
_GOES_ON = re.compile(r"%? [a-z]{3,}(?:[.,!?]|$| [a-z]+ )")  # `12.5 dollars.`
_GENERATED = frozenset("sample generated prompt question answer output completion response".split())
_GENERATED_LABEL = re.compile(rf"\b(?:{'|'.join(sorted(_GENERATED))})(?: text)?: +[A-Za-z]", re.IGNORECASE)
_SPACED_SIGN = re.compile(r" = +$")
_PREPOSITIONS = frozenset("to from by at in with".split())
_LINKS = frozenset("on set data dataset the for".split())
_FILLERS = frozenset(
    "info debug root with at and in to from after of is was a an by got get new current final done finished "
    "finish end ended complete completed summary result results metrics stats start starting begin reached "
    "achieved this".split()
)


class Slot(NamedTuple):
    place: int  # among the line's numbers
    name: str  # empty for a bare `3/90`
    role: Role
    joint: str  # `=` as in `a=1`, `:` for any other mark, or a space
    is_bounded: bool  # marks, or other values, stand on both sides
    has_bracket: bool  # a second number follows in brackets: a running mean, or a percentage


class Layout(NamedTuple):
    slots: tuple[Slot, ...]
    split: str  # the last that was said
    has_prose: bool


@functools.lru_cache(maxsize=512)
def layout_of(gaps: tuple[str, ...]) -> Layout:
    """`gaps` are the texts before each number, and after the last."""
    gaps, split_after = _without_splits_after(tuple(map(_shortened, gaps)))
    slots: list[Slot] = []
    label = carried = quantity = postponed = ""
    is_best = has_prose = in_call = is_placed = is_generated = False
    first = next((index for index, gap in enumerate(gaps[:8]) if _LEVEL.search(gap)), 0)
    is_reversed = role_of(gaps[-1].strip()) == "result"  # `0.5 loss 0.9 acc`
    for index in range(first, len(gaps) - 1):
        gap, after = gaps[index], gaps[index + 1]
        is_last = index + 2 == len(gaps)
        gap = _LEVEL.split(gap, maxsplit=1)[-1] if index == first else _without_unit(gap)
        if _PLACE_IN_CODE.search(gap) and re.match(r" - |\]| \|", after):
            continue
        gap = postponed + _NOTE.sub(_note_as_word, gap).replace("'s ", " ")
        postponed = ""
        if re.fullmatch(r" ?[:=]\s*| is:? ", after) and (early := _EARLY_NAME.search(gap[-200:])):
            gap, postponed, after = early[2], early[1], ","
        in_call = (in_call and ")" not in gap) or _CALL.search(gap) is not None
        if _RESTATES.search(gap):
            break
        if in_call:
            continue
        before, words, joint = _phrase(gap)
        said = re.findall(r"[\w./-]*\w", before.lower())
        label = next((SPLITS[word] for word in reversed(said) if word in SPLITS), label)
        carried = "" if SPLITS.keys() & said else carried
        quantity = next((word for word in reversed(said) if role_of(word) == "result"), quantity)
        own, name, dropped = _name_of(words, joint)
        has_prose |= any(word not in _FILLERS and word not in SPLITS for word in (*said, *dropped))
        is_best |= name.lower() in ("best_epoch", "best_step", "best_iter")
        is_best |= _BEST.search(" ".join((*said, *dropped))) is not None
        is_generated |= _GENERATED_LABEL.search(gap) is not None
        is_placed = is_placed and _GENERATED.isdisjoint(said)
        if not name and own and quantity:  # `loss: train 0.5, val 0.6`
            name = quantity
        elif not name and own and re.fullmatch(r"\s*\[\s*", after):  # `Train: 3 [20/390]`
            name = "epoch"
        elif not name and own and len(words) == 1 and joint != " ":  # `Train: 0.9, Val: 0.8`
            name, own = words[0], ""
        elif not name and slots and slots[-1].role == "result" and re.fullmatch(r",? ?\(", gap):
            continue  # `30% (300/1000)` counts no batches
        name = name or _bare_counter(gaps, index)
        role = role_of(name) if name else "batch"
        is_unnamed = joint == " " and (
            is_reversed or name in _PREPOSITIONS or (after.isspace() and not is_last)
        )
        if role in COUNTERS:
            label, is_placed = own or label, True
            if is_best or re.match(r"-[A-Za-z]|\.[a-z]", after):
                continue
        elif (_NOT_ALONE.match(after) and not (after == "," and is_last)) or is_unnamed:
            continue
        elif (is_generated and (dropped or len(words) > 2 or is_everyday(name))) or (
            not (is_placed or own or label or split_after[index])
            and _is_prose(name, joint, gap, after, dropped)
        ):
            has_prose = True
            continue
        else:
            carried = own or carried
            own = own or split_after[index] * (role != "timing")
            name = f"best_{name}" if is_best and "best" not in name.lower() else name
            name = in_split(name, own or (carried if role == "result" else "") or label * (role != "timing"))
        ends = _ENDS.match(after) or _UNIT.match(after) or (not is_last and len(after.split()) <= 2)
        is_bounded = bool(ends) and not dropped and not (before.endswith("(") and role == "unknown")
        slots.append(Slot(index, name, role, joint, is_bounded, re.fullmatch(r" ?\(\s*", after) is not None))
    said = re.findall(r"[A-Za-z]+", _UNIT.sub("", gaps[-1], count=1).lower())
    has_prose |= any(word not in _FILLERS for word in said)
    return Layout(_told_apart(slots), carried or label, has_prose)


def _is_prose(name: str, joint: str, gap: str, after: str, dropped: list[str]) -> bool:
    """Generated text, such as `the cost is 12.50` or `the firm made a loss of 2.5 million`."""
    is_sentence, goes_on = _SENTENCE.search(gap) is not None, _GOES_ON.match(after) is not None
    if joint != " ":  # a sum, as in `so total cost = 12.50`
        is_sum = "_" in name and name not in gap and _SPACED_SIGN.search(gap) is not None
        is_doubtful = name.endswith("cost") or bool(dropped)  # `Error rate = 0.08` is a result
        return is_everyday(name) and is_doubtful and (is_sum or goes_on)
    if is_everyday(name):
        return is_sentence or goes_on
    has_subject = any(word not in _FILLERS and word not in ("model", "network") for word in dropped)
    return name in ("loss", "reward") and is_sentence and has_subject


def _without_splits_after(gaps: tuple[str, ...]) -> tuple[tuple[str, ...], list[str]]:
    """Also the split of each number, where that is said after it or at the end of the line."""
    rest, splits = list(gaps), [""] * (len(gaps) - 1)
    for index, after in enumerate(gaps[1:]):
        said = _SPLIT_AFTER.match(after)
        if said is None or (split := SPLITS.get(said[said.lastindex or 0].lower())) is None:
            continue
        words = re.findall(r"\w+", gaps[index])
        is_last = index + 1 == len(splits)
        if is_last or (not said[3] and words and role_of(words[-1]) == "result"):
            rest[index + 1], splits[index] = after[said.end() :], split
    if any(splits[-1:]) and not any(split_in(gap) for gap in gaps[:-1]):
        splits = splits[-1:] * len(splits)
    return tuple(rest), splits


def _bare_counter(gaps: tuple[str, ...], index: int) -> str:
    """The counters of `[10]<tab>`, `[1, 2000]` and `[1/5][20/90]`, which have no names."""
    if gaps[0].strip() != "[" or index > 1:
        return ""
    if gaps[1].startswith("]\t"):
        return "" if index else "iter"
    is_pair = gaps[1].replace(" ", "") == "][" or (
        gaps[1].strip() == "," and gaps[2:3] and gaps[2][:1] == "]"
    )
    return ("epoch", "batch")[index] if is_pair else ""


def _shortened(gap: str) -> str:
    """So that no search of it takes long."""
    return gap if len(gap) < 300 else f"{gap[:100]} | {gap[-200:]}"


def _without_unit(gap: str) -> str:
    unit = _UNIT.match(gap)
    return gap if unit is None or gap[unit.end() :].lstrip(" ")[:1] in (":", "=") else gap[unit.end() :]


def _note_as_word(note: re.Match[str]) -> str:
    return (
        f" {note[1]}"
        if note[1].lower() in SPLITS or (role_of(note[1]) != "result" and note[1].isalpha())
        else ""
    )


def _phrase(gap: str) -> tuple[str, list[str], str]:
    """What comes before the name, the name's words, and what joins it to its number."""
    joint = _JOINT.search(gap[-200:])
    if joint is None:
        return gap, [], " "
    text = gap[: len(gap) - len(joint[0])]
    phrase = _BREAK.split(text)[-1]
    mark = "=" if joint[1] == "=" else ":" if joint[1].strip() else " "
    words = phrase.split()
    if joint[2] and not any(role_of(word) in COUNTERS for word in words):  # a list, or a bare counter
        return gap, [], " "
    return text[: len(text) - len(phrase)], words, mark


def _name_of(words: list[str], joint: str) -> tuple[str, str, list[str]]:
    """The split that the words say, the name that they make, and the words before that name."""
    lowered = [word.lower() for word in words]
    split = next((SPLITS[word] for word in reversed(lowered) if word in SPLITS), "")
    if len(words) > 1 and role_of(words[-1]) in COUNTERS and role_of("_".join(words)) not in COUNTERS:
        if "this" in lowered or "each" in lowered:
            return "", "", lowered
        if joint == " " and not _NOT_NOW.intersection(lowered):
            return split, words[-1], lowered[:-1]
    if len(words) > 1:
        words = [word for word in words if word.lower() not in SPLITS and word.lower() not in _LINKS]
    elif split:
        words = []
    start = max(
        (
            place + 1
            for place, word in enumerate(words)
            if not _NAME.fullmatch(word)
            or _FILE.fullmatch(word)
            or (word.lower() in _FILLERS and len(lowered) > 1)
        ),
        default=0,
    )
    dropped, words = [word.lower() for word in words[:start]], words[start:]
    if len(words) > _MOST_WORDS or (dropped and any(role_of(word) == "result" for word in dropped)):
        return "", "", dropped + words
    if dropped and len(lowered) > _MOST_WORDS + 1:  # a sentence, which may speak of training in passing
        split = next((SPLITS[word] for word in lowered[-len(words) - 1 :] if word in SPLITS), "")
    if len(words) == 1:
        return split, words[0].rstrip("."), dropped
    return split, "_".join(map(uncapitalised, words)).rstrip("."), dropped


def _told_apart(slots: list[Slot]) -> tuple[Slot, ...]:
    """A repeated name takes the split of the one before it, as in `val_loss 1 acc 2`, or is left out."""
    counts = Counter(slot.name for slot in slots if slot.role not in COUNTERS)
    named, split = [], ""
    for slot in slots:
        split = split_in(slot.name) or split
        named.append(slot._replace(name=in_split(slot.name, split)) if counts[slot.name] > 1 else slot)
    counts = Counter(slot.name for slot in named if slot.role not in COUNTERS)
    return tuple(slot for slot in named if counts[slot.name] < 2)
