"""What a user's modules change as they run and `state_dict` leaves out: counters, queues and generators."""

import copy
import hashlib
import json
import random
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runyard.train.weights.files import DTYPES, read_tensors, write_tensors
from runyard.train.weights.source import LOOSE_TENSORS, LOOSE_VALUES, Source

_LIBRARIES = ("builtins", "abc", "typing", "torch", "transformers", "peft", "runyard")
_MODULES_OWN = frozenset(vars(nn.Module()))
_PLAIN = (bool, int, float, str, type(None))
_DEPTH = 3  # of containers, which may hold themselves


class LooseState:
    """Only what differs from the model as it was built is saved, since building it again gives the rest."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {name: module for name, module in model.named_modules() if _is_users(module)}
        self._built = {
            (name, key): (value, _mark(value))
            for name, module in self._modules.items()
            for key, value in _attributes(module).items()
        }

    def save(self, folder: Path) -> None:
        entries: dict[str, dict[str, Any]] = {}
        tensors: dict[str, Tensor] = {}
        for name, module in self._modules.items():
            for key, value in _attributes(module).items():
                built, mark = self._built.get((name, key), (None, "absent"))
                if _mark(value) == mark:
                    continue
                kind, state = _state_of(value)
                if isinstance(state, Tensor):
                    tensors[f"{name}.{key}"], state = state.detach().cpu().contiguous(), state.is_cpu
                # What was changed in place may be shared with other modules.
                in_place = value is built and type(value) not in _PLAIN
                entries.setdefault(name, {})[key] = {"kind": kind, "state": state, "in_place": in_place}
        if entries:
            (folder / LOOSE_VALUES).write_text(json.dumps(entries, indent=1))
        if tensors:
            write_tensors(folder / LOOSE_TENSORS, tensors)

    def restore(self, source: Source, device: str, *, is_alone: bool = True) -> list[str]:
        """Returns the names of what may not be as it was. With several ranks, each gets the first one's."""
        if not source.is_checkpoint or (file := source.file(LOOSE_VALUES)) is None:
            return []
        tensor_file = source.file(LOOSE_TENSORS)
        tensors = dict(read_tensors([tensor_file] if tensor_file else []))
        lost = []
        for name, entries in json.loads(file.read_bytes()).items():
            # All of a module's or none, since a flag may promise that a cache is there.
            is_whole = name in self._modules and all(entry["kind"] for entry in entries.values())
            if not (is_whole and is_alone):
                lost += [f"{name}.{key}".lstrip(".") for key in entries]
            for key, entry in entries.items() if is_whole else ():
                state = entry["state"]
                if (tensor := tensors.get(f"{name}.{key}")) is not None:
                    state = tensor.to("cpu" if state else device, copy=True)
                module = self._modules[name]
                target = getattr(module, key, None) if entry["in_place"] else None
                setattr(module, key, _restored(entry["kind"], state, target))
        return lost


def _is_users(module: nn.Module) -> bool:
    return any(kind.__module__.partition(".")[0] not in _LIBRARIES for kind in type(module).__mro__)


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = {key: value for key, value in vars(module).items() if key not in _MODULES_OWN}
    return own | {key: module._buffers.get(key) for key in sorted(module._non_persistent_buffers_set)}


def _mark(value: Any, depth: int = _DEPTH) -> object:
    """It changes when the value does. Of an unknown kind of object, only a replacement shows."""
    kind, state = _state_of(value)
    if isinstance(state, Tensor):
        flat = state.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)  # of stride 1
        content = flat.view(torch.uint8).numpy()
        return kind, state.shape, hashlib.sha256(content.data).digest()
    if kind:
        return kind, copy.copy(state)
    if isinstance(value, dict | list | tuple | set | deque) and depth:
        return [_mark(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in value.get_state()]
    # A checkpoint holds the parameters, and a tuple may be made only to be looked at.
    return None if isinstance(value, nn.Parameter | tuple) else id(value)


def _state_of(value: Any) -> tuple[str | None, Any]:
    """Its kind, or None if it cannot be stored, and a tensor or JSON."""
    if type(value) in _PLAIN or (type(value) is list and all(type(item) in _PLAIN for item in value)):
        return "plain", value
    if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        return ("tensor", value) if value.dtype in DTYPES else (None, None)
    if type(value) is np.ndarray and value.dtype in (np.float32, np.float64, np.int32, np.int64, np.bool_):
        return "array", torch.from_numpy(np.require(value, requirements=["C", "W"]))
    if isinstance(value, torch.Generator):
        return f"torch generator on {value.device.type}", value.get_state()
    if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
        return "numpy generator", value.bit_generator.state
    if type(value) is random.Random:
        return "python generator", value.getstate()
    return None, None


def _restored(kind: str, state: Any, target: Any) -> Any:
    """`target`, if there is one, is changed and returned."""
    if kind == "tensor":
        if not isinstance(target, Tensor) or target.shape != state.shape or not target.is_contiguous():
            return state
        target.detach().copy_(state)
    elif kind in ("array", "plain"):
        state = state.numpy() if kind == "array" else state
        if target is None:
            return state
        target[... if kind == "array" else slice(None)] = state
    elif kind == "numpy generator":
        target = target or np.random.default_rng()
        target.bit_generator.state = state
    elif kind == "python generator":
        target = target or random.Random()
        target.setstate((state[0], tuple(state[1]), state[2]))
    else:
        target = target or torch.Generator(kind.rpartition(" ")[2])
        target.set_state(state)
    return target
