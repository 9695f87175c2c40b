"""Sizes and durations, as people write and read them."""

import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_DURATION_PART = re.compile(
    _NUMBER + r"\s*(ms|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*", re.IGNORECASE
)


def parse_size(text: str) -> int:
    """Bytes in `4G`, `2.5 GiB` or `512MB`. Every prefix is a power of 1024, as schedulers read them."""
    match = re.fullmatch(_NUMBER + r"\s*([kmgt]?)(?:i?b?)", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 4G")
    return round(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " "))


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s`, `1h30m`, `01:30:00` or `2-12:00:00`."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d\d)", text):
        if clock[1] and not clock[2]:  # Slurm's days-hours:minutes
            return parse_duration(f"{text}:00")
        return sum(int(part or 0) * _SECONDS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True))
    if text and not _DURATION_PART.sub("", text):
        parts = _DURATION_PART.findall(text.lower())
        return sum(float(number) * _SECONDS[unit if unit == "ms" else unit[0]] for number, unit in parts)
    raise ValueError(f"{text!r} is not a duration such as 90s, 1h30m or 01:30:00")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def count(number: float, noun: str) -> str:
    """`1 run`, `2 runs`."""
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
