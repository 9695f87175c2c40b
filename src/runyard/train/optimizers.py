"""Builds the optimizer that a config names, and stores its state by parameter name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runyard.optim.adafactor import Adafactor
from runyard.optim.basic import SGD, Adam, Group, Optimizer, TensorFlowAdam
from runyard.optim.muon import Muon
from runyard.train.config import OptimConfig

_PLAIN_NUMBER = ":number"  # marks state that was a Python number, such as a step count
_OF_THE_GROUP = "group:"  # marks state that the optimizer keeps in the parameter's group


def parameter_groups(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    lr_multiple: Callable[[str], float],
    weight_decay: float,
    *,
    part: Callable[[str], str] = lambda name: "",
    decay_vectors: bool = False,
) -> list[Group]:
    """Groups that share a rate, a part and a kind. Biases and gains are vectors: they have one dimension."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    members = defaultdict(list)
    for name, weight in weights.items():
        is_matrix = weight.ndim > 1
        is_hidden = is_matrix and model.get_parameter(name) not in tables
        members[lr_multiple(name), part(name), is_matrix, is_hidden].append(weight)
    return [
        {
            "params": params,
            "lr_multiple": multiple,
            "part": part_name,
            "weight_decay": weight_decay if is_matrix or decay_vectors else 0.0,
            "hidden_matrices": is_hidden,
        }
        for (multiple, part_name, is_matrix, is_hidden), params in members.items()
    ]


def build_optimizer(config: OptimConfig, groups: list[Group], precision: str) -> Optimizer:
    betas = (0.9 if config.beta1 is None else config.beta1, config.beta2)
    match config.name:
        case "sgd":
            return SGD(groups, config.momentum or 0.0)
        case "adam" | "adamw":
            kind = TensorFlowAdam if config.epsilon_style == "tensorflow" else Adam
            return kind(groups, betas, config.epsilon, decoupled=config.name == "adamw")
        case "adafactor":
            return Adafactor(
                groups,
                config.lr,
                beta1=config.beta1 or 0.0,
                beta2=config.beta2,
                decay_type=config.decay_type,
                decay_exponent=config.decay_exponent,
            )
        case "muon":
            momentum = 0.95 if config.momentum is None else config.momentum
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            return Muon(groups, betas, config.epsilon, momentum=momentum, dtype=dtype)


def optimizer_tensors(
    optimizer: Optimizer, weights: Mapping[str, Tensor], settings: list[Group]
) -> dict[str, Tensor]:
    """Keyed `parameter/moment`. `settings` are its groups as they were built, which come from the config.

    What it has changed in a group since, such as Prodigy's step size, goes with each of the group's weights,
    because other layouts have other groups.
    """
    shared: dict[Tensor, dict[str, Any]] = {}
    for group, built in zip(optimizer.param_groups, settings, strict=True):
        shared |= dict.fromkeys(group["params"], _learned(group, built))
    tensors = {}
    for name, weight in weights.items():
        for key, value in (optimizer.state.get(weight, {}) | shared.get(weight, {})).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = value
            else:
                dtype = torch.float64 if torch.tensor(value).is_floating_point() else torch.int64
                tensors[f"{name}/{key}{_PLAIN_NUMBER}"] = torch.tensor(value, dtype=dtype)
    return tensors


def _learned(group: Group, built: Group) -> dict[str, Any]:
    return {
        _OF_THE_GROUP + key: value
        for key, value in group.items()
        if key != "lr"
        and (isinstance(value, Tensor) or (isinstance(value, int | float) and value != built.get(key)))
    }


def _beside(weight: Tensor, state: Tensor) -> Tensor:
    """Fused kernels ignore strides, so a moment must be laid out as its weight is, such as channels last."""
    if state.shape == weight.shape and not weight.is_contiguous():
        return torch.empty_like(weight, dtype=state.dtype).copy_(state)
    return state.to(weight.device, copy=True)


def restore_optimizer(
    optimizer: Optimizer, weights: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    for stored_name, tensor in tensors:
        name, _, key = stored_name.rpartition("/")
        if (weight := weights.get(name)) is not None:  # a fork may have frozen it
            value = tensor.tolist() if key.endswith(_PLAIN_NUMBER) else _beside(weight, tensor)
            place = groups[weight] if key.startswith(_OF_THE_GROUP) else optimizer.state[weight]
            place[key.removeprefix(_OF_THE_GROUP).removesuffix(_PLAIN_NUMBER)] = value
