"""The load-balancing loss of a mixture of experts.

`transformers` computes it over a whole pass, where it depends on how a batch is cut. Here the model's own
formula is applied to each sequence, as if it were alone.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runyard.base.errors import UserError

_SETTINGS = ("num_experts", "num_experts_per_tok", "router_aux_loss_coef")


def asks_for_balance(model: Any) -> bool:
    """By the setting that makes `transformers` add the loss."""
    if not getattr(model.config.get_text_config(), "output_router_logits", False):
        return False
    if _formula(model) is None or not all(hasattr(model, name) for name in _SETTINGS):
        raise UserError(
            "this model asks for a load-balancing loss of a kind that runyard does not know. "
            "To train without it, set output_router_logits to false in its config.json."
        )
    return True


def balance_losses(model: Any, router_logits: Sequence[Tensor], paths: Sequence[Tensor]) -> Tensor:
    """One for each sequence, times the model's coefficient. A path is its tokens' places in the pass."""
    layers = [logits.flatten(0, -2) for logits in router_logits]
    own = (tuple(logits.index_select(0, path) for logits in layers) for path in paths)
    losses = [_formula(model)(logits, model.num_experts, model.num_experts_per_tok) for logits in own]
    return model.router_aux_loss_coef * torch.stack(losses)


def _formula(model: Any) -> Any:
    modules = (sys.modules[kind.__module__] for kind in type(model).__mro__)  # sharding makes a subclass
    formulas = (getattr(module, "load_balancing_loss_func", None) for module in modules)
    return next(filter(None, formulas), None)
