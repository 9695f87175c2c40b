"""The page's own styles and scripts, each joined into one text."""

import posixpath
import re
from pathlib import Path

STATIC = Path(__file__).with_name("static")
TEMPLATES = Path(__file__).with_name("templates")
_STYLES = ("theme.css", "layout.css", "controls.css", "tables.css", "charts.css", "run.css")
_IMPORT = re.compile(
    r'^import (?:(?:\* as )?(?P<names>\{[^}]*\}|\w+) from )?"(?P<path>[^"]+)";$', re.MULTILINE
)
_EXPORT = re.compile(r"^export (?=(?:const|class|function|async function) (\w+))", re.MULTILINE)


def styles() -> str:
    return "\n".join((STATIC / "styles" / name).read_text(encoding="utf-8") for name in _STYLES)


def script(entry: str) -> str:
    """A module and all that it imports. Fetched one by one, they take longer than a long curve does."""
    joined: dict[str, str] = {}  # each module after those that it imports

    def add(name: str) -> None:
        def as_constant(match: re.Match[str]) -> str:
            imported = posixpath.normpath(posixpath.join(posixpath.dirname(name), match["path"]))
            if imported not in joined:
                add(imported)
            return f'const {match["names"]} = modules["{imported}"];' if match["names"] else ""

        source = _IMPORT.sub(as_constant, (STATIC / name).read_text(encoding="utf-8"))
        exported, body = ", ".join(_EXPORT.findall(source)), _EXPORT.sub("", source)
        joined[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exported} }};\n}})();\n'

    add(entry)
    return "const modules = {};\n" + "".join(joined.values())
