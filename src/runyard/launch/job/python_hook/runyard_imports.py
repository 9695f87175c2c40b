"""Acts on a module once it is imported, which most processes never do."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_act(module: Any) -> None:
                load(module)
                self._action(module)

            spec.loader.exec_module = load_and_act
        return spec


def after_import(name: str, action: Callable[[Any], None]) -> None:
    sys.meta_path.insert(0, _Finder(name, action))
