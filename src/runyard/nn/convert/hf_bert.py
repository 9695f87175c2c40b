"""Hugging Face's BERT tensors under the names and layout of `Bert`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_MODULES = {
    "embeddings.word_embeddings": "embed.tokens",
    "embeddings.position_embeddings": "embed.positions",
    "embeddings.token_type_embeddings": "embed.types",
    "embeddings.LayerNorm": "embed.norm",
    "pooler.dense": "pooler",
}
_BLOCK_MODULES = {
    "attention.output.dense": "attention.out",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "mlp.up",
    "output.dense": "mlp.down",
    "output.LayerNorm": "mlp_norm",
}
_QKV = ("attention.self.query", "attention.self.key", "attention.self.value")
_OLD_KINDS = {"gamma": "weight", "beta": "bias"}
_TASK_HEADS = ("cls.", "classifier.", "qa_outputs.")


def from_hugging_face(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Task heads are left out. Any other name that is not BERT's passes through, for the loader to report."""
    projections: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        module, _, kind = name.removeprefix("bert.").rpartition(".")
        kind = _OLD_KINDS.get(kind, kind)
        if name.startswith(_TASK_HEADS) or kind == "position_ids":
            continue
        if not module.startswith("encoder.layer."):
            yield f"{_MODULES.get(module, module)}.{kind}", tensor
            continue
        layer, _, inner = module.removeprefix("encoder.layer.").partition(".")
        if inner not in _QKV:
            yield f"blocks.{layer}.{_BLOCK_MODULES.get(inner, inner)}.{kind}", tensor
            continue
        joined = f"blocks.{layer}.attention.qkv.{kind}"
        projections[joined][inner] = tensor
        if len(projections[joined]) == len(_QKV):
            parts = projections.pop(joined)
            yield joined, torch.cat([parts[part] for part in _QKV])
