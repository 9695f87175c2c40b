"""Amulet's names for hardware, such as `G4`, `2xG8-H100` and `16C2`."""

import re
from dataclasses import dataclass

_SKU = re.compile(
    r"(?P<series>[\w.-]+:)?(?:(?P<nodes>\d{1,6}) ?x ?)?(?P<memory>\d{1,6})?(?P<kind>[GC])(?P<count>\d{1,6})?"
    r"(?P<rest>(?:-\w+)*(?: ?@.*)?)",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Sku:
    resources: dict[str, int | str]  # in the native form
    is_choosy: bool  # it also asks for a kind of hardware or a place


def parse_sku(text: str) -> Sku:
    if not (match := _SKU.fullmatch(text)):
        raise ValueError(f"{text[:80]!r} is not of the form G4, 2xG8, 32G4-V100 or C8")
    count, has_gpus = int(match["count"] or 1), match["kind"] in "Gg"
    resources: dict[str, int | str] = {"gpus": count if has_gpus else 0}
    if match["nodes"] and int(match["nodes"]) != 1:
        resources["nodes"] = int(match["nodes"])
    if not has_gpus:
        resources |= {"cpus": count} | ({"memory": f"{match['memory']}G"} if match["memory"] else {})
    return Sku(resources, bool(match["series"] or match["rest"] or (has_gpus and match["memory"])))
