"""The peer for DALL-E: a plain loop over `dalle-pytorch`, with miniDALL-E's options and runyard's weights.

pip install --no-deps dalle-pytorch==1.6.6 axial-positional-embedding==0.2.1 rotary-embedding-torch einops
"""

import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from runyard.recipes.dalle.config import DalleModel
from runyard.recipes.dalle.model import Dalle


def build(ours: Dalle, shape: DalleModel, *, dense: bool = False) -> Any:
    """`dense` takes its masked attention in place of its sparse one."""
    # These serve only its downloads of pretrained tokenizers.
    unused = ("omegaconf", "taming", "taming.models", "taming.models.vqgan", "pkg_resources")
    sys.modules.update({name: mock.MagicMock() for name in unused})
    from dalle_pytorch import DALLE, DiscreteVAE

    embed, head = ours.embed, ours.head
    grid, codes = embed.rows.num_embeddings, embed.image.num_embeddings
    peer = DALLE(
        dim=shape.width,
        vae=DiscreteVAE(image_size=2 * grid, num_layers=1, num_tokens=codes, hidden_dim=1, codebook_dim=1),
        num_text_tokens=embed.text.num_embeddings - shape.text_length,
        text_seq_len=shape.text_length,
        depth=shape.layers,
        heads=shape.heads,
        dim_head=shape.head_size,
        attn_types=tuple(shape.attention),
        sandwich_norm=shape.sandwich_norm,
        shift_tokens=False,
        rotary_emb=False,
        optimize_for_inference=dense,
    )
    pairs = [
        (peer.text_emb.weight, embed.text.weight),
        (peer.text_pos_emb.weight, embed.text_positions.weight),
        (peer.image_emb.weight, embed.image.weight),
        *zip(peer.image_pos_emb.parameters(), (embed.rows.weight, embed.columns.weight), strict=True),
        *zip(peer.to_logits[0].parameters(), head.norm.parameters(), strict=True),
        (peer.to_logits[1].weight, torch.cat([head.text.weight, head.image.weight])),
        (peer.to_logits[1].bias, torch.cat([head.text.bias, head.image.bias])),
    ]
    for branches, block in zip(peer.transformer.layers.layers, ours.blocks, strict=True):
        for branch, name in zip(branches, ("attention", "mlp"), strict=True):
            norm, layer, end = (getattr(block, name + suffix) for suffix in ("_norm", "", "_end"))
            scale, *sandwich = end.parameters()
            own = (scale, *norm.parameters(), *sandwich, *layer.parameters())
            pairs += zip(branch.parameters(), own, strict=True)
    with torch.no_grad():
        for theirs, weight in pairs:
            theirs.copy_(weight.view(theirs.shape))
    return peer.to(embed.text.weight.device)


class PlainLoop:
    """At its best: fused Adam, pictures that are tokens already, and autocast where the hardware has bf16."""

    def __init__(self, model: Any, rate: float, *, bf16: bool) -> None:
        self.model, self.bf16 = model.train(), bf16
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(trained, rate, eps=1e-6, fused=True)

    def loss(self, tokens: Tensor) -> Tensor:
        length = self.model.text_seq_len
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.bf16):
            return self.model(tokens[:, 1 : 1 + length], tokens[:, 1 + length :], return_loss=True)

    def step(self, tokens: Tensor, micro_batch_size: int) -> None:
        for part in tokens.split(micro_batch_size):
            (self.loss(part) * len(part) / len(tokens)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
