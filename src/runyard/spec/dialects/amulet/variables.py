"""`$VAR`, `${VAR}` and `$$`, which Amulet fills on the submitter's machine."""

import os
import re
from collections.abc import Callable
from typing import Any

from runyard.spec.dialects.section import Reading, texts_in
from runyard.spec.secrets import is_secret_variable, marker
from runyard.spec.shell_quoting import quote_after

_REFERENCE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


class Variables:
    def __init__(self, reading: Reading) -> None:
        self.defaults: dict[str, str] = {}
        self._reading = reading

    def fill(self, text: str, place: str, protect: Callable[[str], str] = str) -> str:
        """An unset variable stays as `${VAR}` and is listed. `protect` is applied to what is put in."""

        def filled(match: re.Match[str]) -> str:
            return protect(self._value(name, place)) if (name := match[1] or match[2]) else "$"

        return _REFERENCE.sub(filled, text)

    def fill_line(self, line: str, place: str, protect: Callable[[str], str] = str) -> str:
        """For a shell line. A variable may stand for several words, but the file's folder is always one."""

        def quoted(match: re.Match[str]) -> str:
            if "CONFIG_DIR" not in match.groups():
                return match[0]
            folder = quote_after(line[: match.start()].replace("$$", "$"), str(self._reading.folder))
            return protect(folder).replace("$", "$$")

        return self.fill(_REFERENCE.sub(quoted, line), place, protect)

    def unset_elsewhere(self, tree: Any) -> list[str]:
        """The unset variables that only keys without effect use."""
        names = {one or other for text in texts_in(tree) for one, other in _REFERENCE.findall(text)}
        names -= {"", "CONFIG_DIR", *os.environ, *self.defaults}
        return sorted(
            name
            for name in names
            if f"${{{name}}}" not in self._reading.unset and not is_secret_variable(name)
        )

    def _value(self, name: str, place: str) -> str:
        if name == "CONFIG_DIR":
            return str(self._reading.folder)
        if name in self.defaults and name not in os.environ:
            return self.defaults[name]
        if is_secret_variable(name):
            return marker(name)
        if name not in os.environ:
            need = f"the variable {name}, which {place} uses. For the job's own variable, write $${name}."
            self._reading.unset.setdefault(f"${{{name}}}", need)
        return os.environ.get(name, f"${{{name}}}")
