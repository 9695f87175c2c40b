"""PEFT's LoRA layers, with a forward and backward pass that keep and copy less.

N tokens, I inputs, O outputs, R rank.
"""

import functools
from typing import Any, cast

import peft
import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.pytorch_utils import Conv1D

from runyard.base.errors import UserError
from runyard.recipes.llm.dropout import Dropout
from runyard.recipes.llm.origin import Adapter
from runyard.train.device.activation_checkpointing import blocks_of

_ADAPTER = "default"
_GATED = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")  # each is down(activation(gate(x)) * up(x))


def add_adapter(model: Any, adapter: Adapter) -> Any:
    """Change `model` in place, and return PEFT's wrapper of it."""
    names = {module: name for name, module in model.named_modules()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    tables = tables[:1] if tables[0].weight is tables[1].weight else tables
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=cast(int, adapter.alpha),  # PEFT takes fractions too
        target_modules=adapter.targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in names),
        trainable_token_indices={names[table]: adapter.tokens for table in tables}
        if adapter.tokens
        else None,
        **adapter.others,
    )
    try:
        wrapper = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"model.lora does not fit this model: {str(error).splitlines()[0]}") from None
    adapted = [*wrapper.targeted_module_names, *wrapper.targeted_parameter_names]
    for target in [] if isinstance(adapter.targets, str) else adapter.targets:
        if not any(target in name for name in adapted):
            raise UserError(f"model.lora.targets: this model has no layer named {target}.")
    return wrapper


def untie_if_adapted(model: Any) -> None:
    """Before merging, which would add an adapter of the output layer to its tied embeddings too."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(layer, lora.LoraLayer) for layer in (table, head)) and table.weight is head.weight:
        base = getattr(head, "base_layer", head)
        base.weight = nn.Parameter(base.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def speed_up(network: Any, rate: float) -> Dropout | None:
    """Give the plain linear adapters the pass below. Returns their dropout, if they have any."""
    dropout = Dropout(rate) if rate else None
    for module in network.modules():
        if type(module) is lora.Linear:
            layer: Any = module
            layer.__class__ = _Linear
            is_head = layer is network.get_output_embeddings()  # which gets only some of the tokens
            layer.masks = None if is_head else dropout and (dropout, dropout.add_layer(layer.in_features))
        elif _is_gated_by_silu(module):
            module.forward = functools.partial(_gated, module)
    return dropout


@torch.no_grad()
def narrow_frozen(network: nn.Module) -> None:
    """Keep in bf16 the adapted float32 matrices that lose nothing by it. Each use widens them again."""
    for block in blocks_of(network):
        for layer in block.modules():
            if isinstance(layer, _Linear):
                weight: Any = layer.base_layer.weight
                if weight.dtype == torch.float32 and torch.equal(narrow := weight.bfloat16(), weight):
                    weight.data, layer.is_narrowed = narrow, True


def _is_gated_by_silu(module: nn.Module) -> bool:
    kind = type(module)
    is_known = kind.__name__ in _GATED and kind.__module__.startswith("transformers.models.")
    return is_known and type(module.act_fn) is SiLUActivation


def _gated(mlp: Any, x: Tensor) -> Tensor:
    """Keeps two of the MLP's four wide tensors, since the other two are quick to compute again."""
    if not isinstance(mlp.down_proj, _Linear):  # it has no adapter, or that has been merged
        return type(mlp).forward(mlp, x)
    gate = mlp.gate_proj(x)
    return mlp.down_proj(mlp.up_proj(x), gate=gate)


class _Linear(lora.Linear):
    masks: tuple[Dropout, int] | None
    is_narrowed = False

    def forward(self, x: Tensor, *args: Any, gate: Tensor | None = None, **kwargs: Any) -> Tensor:
        base: Any = self.base_layer
        weight = base.weight.T if self.fan_in_fan_out else base.weight
        scale, masks, choices = self.scaling[_ADAPTER], None, None
        if self.masks:
            dropout, layer = self.masks
            masks, choices = dropout.masks(layer)
            scale /= 1 if masks is None else 1 - dropout.rate
        device = x.device.type
        dtype = torch.float32 if self.is_narrowed else weight.dtype
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
        down, up = self.lora_A[_ADAPTER].weight, self.lora_B[_ADAPTER].weight
        rows, down, up = (part.to(dtype) for part in (x.flatten(0, -2), down, up))
        gate = None if gate is None else gate.flatten(0, -2).to(dtype)
        y = _Adapted.apply(rows, weight, base.bias, down, up, scale, masks, choices, gate)
        return y.view(*x.shape[:-1], y.shape[-1])


class _Adapted(torch.autograd.Function):
    """`x Wᵀ + b + scale (mask x) Aᵀ Bᵀ`, with W and b frozen. Neither the mask nor its product is kept.

    With a `gate`, `silu(gate) x` stands for `x`, and is not kept either.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # (N, I)
        weight: Tensor,  # (O, I)
        bias: Tensor | None,
        down: Tensor,  # (R, I)
        up: Tensor,  # (O, R)
        scale: float,
        masks: Tensor | None,
        choices: Tensor,
        gate: Tensor | None,  # (N, I)
    ) -> Tensor:
        given = x
        x = given if gate is None else F.silu(gate).mul_(given)
        dropped = x if masks is None else masks.index_select(0, choices).to(x.dtype).mul_(x)
        narrow = F.linear(dropped, down).mul_(scale)
        ctx.save_for_backward(given, gate, weight, down, up, narrow)
        ctx.others = scale, masks, choices
        return F.linear(x, weight.to(x.dtype), bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        given, gate, weight, down, up, narrow = ctx.saved_tensors
        scale, masks, choices = ctx.others
        opened = None if gate is None else F.silu(gate)
        x = given if opened is None else opened * given
        gradient = gradient.contiguous()
        narrow_gradient = (gradient @ up).mul_(scale)
        mask = None if masks is None else masks.index_select(0, choices).to(x.dtype)
        x_gradient = gate_gradient = None
        if ctx.needs_input_grad[0] or gate is not None:
            x_gradient = gradient @ weight.to(x.dtype)
            if mask is None:
                x_gradient.addmm_(narrow_gradient, down)
            else:
                x_gradient.addcmul_(narrow_gradient @ down, mask)
            if opened is not None:
                gate_gradient = torch.ops.aten.silu_backward(x_gradient * given, gate)
                x_gradient.mul_(opened)
        down_gradient = narrow_gradient.T @ (x if mask is None else mask.mul_(x))
        return x_gradient, None, None, down_gradient, gradient.T @ narrow, None, None, None, gate_gradient
