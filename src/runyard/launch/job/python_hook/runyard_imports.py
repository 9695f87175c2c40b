"""Acts on a module once it is imported, which most processes never do."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_actions: dict[str, list[Callable[[Any], None]]] = {}
_sought: set[str] = set()


class _Finder:
    """One for all modules, since every import asks every finder."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _actions or name in _sought:
            return None
        _sought.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _sought.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_act(module: Any) -> None:
                load(module)
                for action in _actions.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = load_and_act
        return spec


_FINDER = _Finder()


def after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _actions.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
