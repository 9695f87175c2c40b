"""MLflow: its functions, and the client that they and other libraries call."""

from __future__ import annotations

import os
from typing import Any

from .calls import enclosing, watch
from .reports import Report, Steps, report
from .samples import table_text
from .settings import report_settings

_steps = Steps()


def _log_metrics(metrics: Any, step: Any = None, *_: Any, **__: Any) -> Report | None:
    return report("mlflow", metrics, 0 if enclosing() else _steps.of(step, metrics))


def _log_metric(key: str, value: Any, step: Any = None, *_: Any, **__: Any) -> Report | None:
    return _log_metrics({key: value}, step)


def patch_functions(module: Any) -> None:
    """Below these, a missing step has become 0, and a setting has become text."""
    watch(module, "log_metric", _log_metric)
    watch(module, "log_metrics", _log_metrics)
    watch(module, "log_params", after=lambda _, params, *__, **___: report_settings(params))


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
    _log_metric(key, value, step)


def _batch(_client: Any, run_id: str, metrics: Any = (), params: Any = (), *_: Any, **__: Any) -> None:
    if isinstance(metrics, (list, tuple)):  # an iterator must be left for MLflow
        for metric in metrics:
            if not metric.key.startswith("system/"):  # its own gauges, whose steps count seconds
                _log_metric(metric.key, metric.value, metric.step)


def _param(_client: Any, run_id: str, key: str, value: Any, *_: Any, **__: Any) -> None:
    report_settings({key: value})


def _sample(file: str, value: Any, step: Any = None) -> None:
    report("mlflow", {os.path.splitext(file)[0]: value}, _steps.last if step is None else int(step))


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
    _sample(artifact_file or f"{key}.png", image.to_pil() if hasattr(image, "to_pil") else image, step)


def _table(_client: Any, run_id: str, data: Any, artifact_file: str) -> None:
    if isinstance(data, dict):
        columns = [
            [value] if isinstance(value, str) or not hasattr(value, "__len__") else value
            for value in data.values()
        ]
        data = table_text(data, zip(*columns))  # noqa: B905
    _sample(artifact_file, data)


def _text(_client: Any, run_id: str, text: str, artifact_file: str) -> None:
    _sample(artifact_file, text)


def _figure(_client: Any, run_id: str, figure: Any, artifact_file: str, **__: Any) -> None:
    _sample(artifact_file, figure)


def patch_client(module: Any) -> None:
    watchers = {
        "log_metric": _client_metric,
        "log_batch": _batch,
        "log_param": _param,
        "log_image": _image,
        "log_table": _table,
        "log_text": _text,
        "log_figure": _figure,
    }
    for name, watcher in watchers.items():
        watch(module.MlflowClient, name, watcher)  # type: ignore[arg-type]
