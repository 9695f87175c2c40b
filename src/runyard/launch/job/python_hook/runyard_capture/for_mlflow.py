"""MLflow: its functions, and the client that they and other libraries call."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from typing import Any

from .calls import enclosing, watch
from .reports import Report, Steps, report
from .samples import table_text
from .settings import report_settings
from .tracks import Track


class _Run:
    def __init__(self, title: Any = None, *, is_nested: bool = False) -> None:
        self.track, self.steps = Track(title, is_nested=is_nested), Steps()


# By MLflow's id. A run that a call is about to start by itself stands under that call's thread.
_runs: dict[Any, _Run] = {}


def _run_of(run_id: str | None) -> _Run:
    thread = threading.get_ident()
    if run_id is not None and thread in _runs:
        _runs[run_id] = _runs.pop(thread)
    if (run_id or thread) not in _runs:
        _runs[run_id or thread] = _Run()
    return _runs[run_id or thread]


def _log(run_id: str | None, metrics: Any, step: Any) -> Report | None:
    run = _run_of(run_id)
    return report("mlflow", metrics, 0 if enclosing() else run.steps.of(step, metrics), run.track)


def _log_settings(run_id: str | None, settings: Any) -> None:
    label = _run_of(run_id).track.label
    report_settings({label: settings} if label else settings)


def patch_functions(module: Any) -> None:
    """Below these, a missing step has become 0, and a setting has become text."""

    def run_id_of(given: dict[str, Any]) -> Any:
        active = module.active_run()
        return given.get("run_id") or (active and active.info.run_id)

    def logging(function: Any, *arguments: Any, **options: Any) -> Report | None:
        given = _by_name(function, arguments, options)
        metrics = given["metrics"] if "metrics" in given else {given["key"]: given["value"]}
        return _log(run_id_of(given), metrics, given.get("step"))

    def configured(_result: Any, *arguments: Any, **options: Any) -> None:
        given = _by_name(module.log_params, arguments, options)
        _log_settings(run_id_of(given), given["params"])

    for name in ("log_metric", "log_metrics"):
        watch(module, name, functools.partial(logging, getattr(module, name)))
    watch(module, "log_params", after=configured)


def _by_name(function: Any, arguments: Any, options: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*arguments, **options).arguments)


def _created(
    run: Any,
    _client: Any,
    experiment_id: str,
    start_time: Any = None,
    tags: Any = None,
    run_name: Any = None,
    **_: Any,
) -> None:
    if threading.get_ident() not in _runs:
        _runs[run.info.run_id] = _Run(run_name, is_nested=(tags or {}).get("mlflow.parentRunId") in _runs)


def _ending(_client: Any, run_id: str, *_: Any, **__: Any) -> None:
    _run_of(run_id).track.is_open = False


def _client_metric(
    _client: Any,
    run_id: str,
    key: str,
    value: Any,
    timestamp: Any = None,
    step: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    _log(run_id, {key: value}, step)


def _batch(_client: Any, run_id: str, metrics: Any = (), params: Any = (), *_: Any, **__: Any) -> None:
    if isinstance(metrics, (list, tuple)):  # an iterator must be left for MLflow
        for metric in metrics:
            if not metric.key.startswith("system/"):  # its own gauges, whose steps count seconds
                _log(run_id, {metric.key: metric.value}, metric.step)


def _param(_client: Any, run_id: str, key: str, value: Any, *_: Any, **__: Any) -> None:
    _log_settings(run_id, {key: value})


def _sample(run_id: str, file: str, value: Any, step: Any = None) -> None:
    run = _run_of(run_id)
    report(
        "mlflow", {os.path.splitext(file)[0]: value}, run.steps.last if step is None else int(step), run.track
    )


def _image(
    _client: Any,
    run_id: str,
    image: Any,
    artifact_file: Any = None,
    key: Any = None,
    step: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    if type(image).__module__ == "numpy":
        from mlflow.tracking.multimedia import convert_to_pil_image

        image = convert_to_pil_image(image)
    _sample(
        run_id, artifact_file or f"{key}.png", image.to_pil() if hasattr(image, "to_pil") else image, step
    )


def _table(_client: Any, run_id: str, data: Any, artifact_file: str) -> None:
    if isinstance(data, dict):
        columns = [
            [value] if isinstance(value, str) or not hasattr(value, "__len__") else value
            for value in data.values()
        ]
        data = table_text(data, zip(*columns))  # noqa: B905
    _sample(run_id, artifact_file, data)


def _text(_client: Any, run_id: str, text: str, artifact_file: str) -> None:
    _sample(run_id, artifact_file, text)


def _figure(_client: Any, run_id: str, figure: Any, artifact_file: str, **__: Any) -> None:
    _sample(run_id, artifact_file, figure)


def patch_client(module: Any) -> None:
    watchers = {
        "log_metric": _client_metric,
        "log_batch": _batch,
        "log_param": _param,
        "log_image": _image,
        "log_table": _table,
        "log_text": _text,
        "log_figure": _figure,
        "set_terminated": _ending,
    }
    for name, watcher in watchers.items():
        watch(module.MlflowClient, name, watcher)  # type: ignore[arg-type]
    watch(module.MlflowClient, "create_run", after=_created)
