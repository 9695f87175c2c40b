"""Weights & Biases. A script whose user has no account runs offline.

`wandb.login()` then returns False. With a key, the script reports to W&B as usual.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any
from urllib.parse import urlsplit

from .calls import enclosing, safely, watch
from .inbox import send
from .reports import STEP_NAMES, Report, as_step, declare_goal, first_step, flat, is_known, report
from .settings import report_settings
from .tracks import Track


class _History:
    """Of one run. A value's step is that of its axis, the call, a counter beside it, or W&B's own count."""

    def __init__(self, run: Any, title: Any = None) -> None:
        self.run = run  # kept, so that no other object gets its id
        self.track = Track(title)
        self.axes: dict[str, str] = {}  # by a metric's name, which may end in `*`
        self._positions: dict[str, int] = {}  # on each axis
        self._count = self.last = first_step()

    def log(self, data: Any, step: Any = None, commit: Any = None, *_: Any, **__: Any) -> Report | None:
        if not isinstance(data, dict):
            return None
        values = dict(flat(data))
        if enclosing():
            return report("wandb", values, 0)
        usual = self._usual_step(values, as_step(step), commit)
        rows: dict[int, dict[str, Any]] = {}
        for axis in self.axes.values():
            position = as_step(data.get(axis))
            if position is not None:
                self._positions[axis] = position
        for name, value in values.items():
            rows.setdefault(self._positions.get(self._axis_of(name), usual), {})[name] = value
        for self.last, row in rows.items():
            report("wandb", row, self.last, self.track)
        return None

    def _axis_of(self, name: str) -> str:
        if name in self._positions or not self.axes:
            return name
        globs = (axis for key, axis in self.axes.items() if key.endswith("*") and name.startswith(key[:-1]))
        return self.axes.get(name) or next(globs, "")

    def _usual_step(self, values: dict[str, Any], given: int | None, commit: Any) -> int:
        step = self._count if given is None else given
        self._count = max(self._count, step) + bool(commit or (commit is None and given is None))
        counter = next((name for name in STEP_NAMES if as_step(values.get(name)) is not None), None)
        return step if given is not None or counter is None else as_step(values.pop(counter)) or 0


_histories: dict[int, _History] = {}  # of the runs that are under way


def _history_of(run: Any, title: Any = None) -> _History:
    if id(run) not in _histories:
        _histories[id(run)] = _History(run, title)
    return _histories[id(run)]


def _logging(run: Any, *arguments: Any, **options: Any) -> Report | None:
    return _history_of(run).log(*arguments, **options)


def _finishing(run: Any, *_: Any, **__: Any) -> None:
    if id(run) in _histories:
        _histories.pop(id(run)).track.is_open = False


def _defining(
    run: Any,
    name: str,
    step_metric: Any = None,
    step_sync: Any = None,
    hidden: Any = None,
    summary: Any = None,
    *_: Any,
    **options: Any,
) -> None:
    if step_metric is not None:
        _history_of(run).axes[name] = getattr(step_metric, "name", step_metric)
    extremes = {"min", "max"}.intersection(str(summary).lower().split(","))
    declare_goal(name, options.get("goal") or (extremes.pop() if len(extremes) == 1 else None))


def _configuring(_run: Any, key: Any = None, val: Any = None, data: Any = None) -> None:
    report_settings({".".join(key) if isinstance(key, tuple) else key: val} if key else data)


def _summarizing(run: Any, summary_record: Any) -> None:
    """A summary of a metric that has a curve is no point of that curve."""
    values = dict(flat({".".join(item.key): item.value for item in summary_record.update}))
    _summarized.update(name for name in values if not is_known(name))
    named = {
        "summary/" * (name not in _summarized) + name: values[name] for name in values if name[:1] != "_"
    }
    history = _history_of(run)
    report("wandb", named, history.last, history.track)


_summarized: set[str] = set()


def patch_run(module: Any) -> None:
    watch(module.Run, "log", _logging)
    watch(module.Run, "_finish", _finishing)
    watch(module.Run, "define_metric", _defining)
    watch(module.Run, "_config_callback", _configuring)
    watch(module.Run, "_summary_update_callback", _summarizing)


_gave_key = False


def _has_account(*settings: Any) -> bool:
    """Where in doubt it has, and W&B decides."""
    if _gave_key or os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    if any(one.api_key or getattr(one, "identity_token_file", None) for one in settings):
        return True
    try:
        with open(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc"), errors="replace") as file:
            logins = file.read()
    except OSError:
        return False
    return any((urlsplit(one.base_url).hostname or "") in logins for one in settings)


def patch_init(module: Any) -> None:
    def logging_in(starter: Any, init_settings: Any) -> None:
        settings = (starter._wl.settings, init_settings)
        is_chosen = init_settings._offline or init_settings._noop or "mode" in init_settings.model_fields_set
        chosen = init_settings if is_chosen else settings[0]
        if not (chosen._offline or chosen._noop or _has_account(*settings)):
            init_settings.mode = "offline"
            send({"notice": "no one is logged in to W&B here, so it runs offline"})

    def started(run: Any, *_: Any, **options: Any) -> None:
        _history_of(run, options.get("name"))
        report_settings(dict(run.config))

    watch(module._WandbInit, "maybe_login", logging_in)
    watch(module, "init", after=started)


def patch_disabled_run(module: Any) -> None:
    watch(module.NoopRun, "log", _logging)
    watch(module.NoopRun, "finish", _finishing)
    watch(module.NoopRun, "define_metric", _defining)


def patch_login(module: Any) -> None:
    login = module.login

    def would_fail(arguments: Any, options: Any) -> bool:
        global _gave_key
        _gave_key = _gave_key or any(arguments[:2]) or bool(options.get("key") or options.get("host"))
        return not _has_account(module.wandb_setup.singleton().settings)

    @functools.wraps(login)
    def login_if_possible(*arguments: Any, **options: Any) -> Any:
        is_command = os.path.basename(sys.argv[0]) == "wandb"
        if not is_command and safely("wandb.login", would_fail, arguments, options):
            return False
        return login(*arguments, **options)

    module.login = login_if_possible
