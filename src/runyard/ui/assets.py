"""Where the page's own files are."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
TEMPLATES = Path(__file__).with_name("templates")
_STYLES = ("theme.css", "layout.css", "controls.css", "tables.css", "charts.css", "run.css")


def styles() -> str:
    return "\n".join((STATIC / "styles" / name).read_text(encoding="utf-8") for name in _STYLES)
