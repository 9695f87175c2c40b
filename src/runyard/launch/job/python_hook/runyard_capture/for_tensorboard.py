"""The SummaryWriters of PyTorch and tensorboardX. Their files lag by minutes, so the calls are recorded."""

from __future__ import annotations

import os
from typing import Any

from .calls import enclosing, watch
from .inbox import rank, send
from .reports import Report, Steps, report
from .settings import report_settings

_SPLITS = ("train", "validation", "valid", "val", "eval", "test")
_steps = Steps()
_folders: dict[str, str] = {}  # where each tag was first written


def _value_of(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(f"{value.simple_value:.7g}")  # 0.1 in place of 0.10000000149011612
    if kind == "image":
        return value.image.encoded_image_string
    plugin, tensor = value.metadata.plugin_data.plugin_name, value.tensor
    if plugin == "text":
        return b"\n".join(tensor.string_val).decode(errors="replace")
    if plugin == "scalars":
        return (
            float(f"{tensor.float_val[0]:.7g}") if tensor.float_val else next(iter(tensor.double_val), None)
        )
    return None


def _name_of(tag: str, folder: str) -> str:
    """Scripts write one tag into a folder for each split, or each fold."""
    tag, last = tag.replace("/text_summary", ""), os.path.basename(folder.rstrip(os.sep))
    if enclosing():
        return tag
    is_repeat = _folders.setdefault(tag, folder) != folder
    lacks_split = "/" not in tag and set(_SPLITS).isdisjoint(tag.lower().replace("_", " ").split())
    return f"{last}/{tag}" if is_repeat or (last in _SPLITS and lacks_split) else tag


def _record(values: dict[str, Any], step: Any) -> Report | None:
    return report("tensorboard", values, 0 if enclosing() else _steps.of(step, values))


def _adding(writer: Any, event: Any, step: Any = None, *_: Any, **__: Any) -> None:
    folder = str(writer.get_logdir())
    values = {value.tag: _value_of(value) for value in event.summary.value}
    if values.get("hp_metric") == -1:  # Lightning's placeholder
        return
    named = {_name_of(tag, folder): value for tag, value in values.items() if value is not None}
    if named:
        _record(named, None if step is None else int(step))  # as the writer cuts it


def _adding_group(
    _writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
) -> Report | None:
    """Each value goes to a folder of its own, under the group's tag."""
    made = _record({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)
    return made and made._replace(numbers={f"{name}/{main_tag}": one for name, one in made.numbers.items()})


def _adding_settings(
    _writer: Any, hparam_dict: Any, metric_dict: Any, *_: Any, **options: Any
) -> Report | None:
    report_settings(hparam_dict)
    return report("tensorboard", metric_dict, options.get("global_step") or _steps.last)


def _opened(_result: Any, writer: Any, *_: Any, **__: Any) -> None:
    if hasattr(writer.event_writer, "_file_name"):
        _covered(None, writer.event_writer)


def _covered(_result: Any, writer: Any, *_: Any, **__: Any) -> None:
    send({"covered": os.path.basename(writer._file_name)})


def patch_writers(module: Any) -> None:
    watch(module.FileWriter, "__init__", after=_opened)
    watch(module.FileWriter, "add_event", _adding)
    watch(module.SummaryWriter, "add_scalars", _adding_group)
    watch(module.SummaryWriter, "add_hparams", _adding_settings)


def patch_tensorboardx_files(module: Any) -> None:
    watch(module.EventsWriter, "__init__", after=_covered)


def patch_files(module: Any) -> None:
    """For TensorBoard's own writers, the supervisor reads the file, wherever it is."""

    def opened(_result: Any, writer: Any, *_: Any, **__: Any) -> None:
        if rank() == 0:
            send({"events": os.path.abspath(writer._file_name)})
        else:
            _covered(None, writer)

    watch(module.EventFileWriter, "__init__", after=opened)
