"""Where the page's own files and Plotly's script are."""

import importlib.util
from pathlib import Path

from runyard.base.errors import RunyardError

STATIC = Path(__file__).with_name("static")
TEMPLATES = Path(__file__).with_name("templates")
STYLES = ("theme.css", "layout.css", "controls.css", "tables.css", "charts.css", "run.css")


def plotly_script() -> Path:
    """Found without importing the package, of which nothing else is used."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise RunyardError("the page needs Plotly: pip install plotly")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"
