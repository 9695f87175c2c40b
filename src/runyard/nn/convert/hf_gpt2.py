"""Hugging Face's GPT-2 tensors under the names and layout of `GPT`, and back."""

from collections.abc import Iterable, Iterator

from torch import Tensor

_MODULES = {
    "wte": "embed.tokens",
    "wpe": "embed.positions",
    "ln_f": "head.norm",
    "lm_head": "head.tokens",
}
_BLOCK_MODULES = {
    "ln_1": "attention_norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.down",
}


def from_hugging_face(tensors: Iterable[tuple[str, Tensor]], *, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """A name that is not GPT-2's passes through, for the loader to report."""
    for name, tensor in tensors:
        module, _, kind = name.removeprefix("transformer.").rpartition(".")
        if module.startswith("h."):
            layer, _, inner = module.removeprefix("h.").partition(".")
            if inner == "attn":  # the causal mask, which older files store
                continue
            # Hugging Face keeps a block's matrices as (in, out).
            yield f"blocks.{layer}.{_BLOCK_MODULES.get(inner, inner)}.{kind}", tensor.t()
        elif not (tied and module == "lm_head"):
            yield f"{_MODULES.get(module, module)}.{kind}", tensor


def to_hugging_face(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Under the names of `GPT2LMHeadModel`."""
    theirs = {ours: name for name, ours in (_MODULES | _BLOCK_MODULES).items()}
    for name, tensor in tensors:
        module, _, kind = name.rpartition(".")
        if module.startswith("blocks."):
            _, layer, inner = module.split(".", 2)
            yield f"transformer.h.{layer}.{theirs[inner]}.{kind}", tensor.t()
        else:
            yield f"{'' if module == 'head.tokens' else 'transformer.'}{theirs[module]}.{kind}", tensor
