"""A tiny checkpoint in the layout of taming-transformers' VQModel, with weights that follow from their names.

Its config would be ch 32, ch_mult [1, 1, 2], 1 block a level, attention at the coarsest level, z_channels 8,
embed_dim 6 and n_embed 16.
"""

import zlib

import numpy as np
import torch


def _layout():
    shapes = {"quantize.embedding.weight": (16, 6)}

    def layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def block(name, before, after):
        layer(f"{name}.norm1", before)
        layer(f"{name}.conv1", after, before, 3, 3)
        layer(f"{name}.norm2", after)
        layer(f"{name}.conv2", after, after, 3, 3)
        if before != after:
            layer(f"{name}.nin_shortcut", after, before, 1, 1)

    for name, sizes in {
        "encoder.down.0.block.0": (32, 32),
        "encoder.down.1.block.0": (32, 32),
        "encoder.down.2.block.0": (32, 64),
        **{f"{half}.mid.block_{number}": (64, 64) for half in ("encoder", "decoder") for number in (1, 2)},
        **{f"decoder.up.2.block.{number}": (64, 64) for number in (0, 1)},
        "decoder.up.1.block.0": (64, 32),
        **{f"decoder.up.{place}": (32, 32) for place in ("1.block.1", "0.block.0", "0.block.1")},
    }.items():
        block(name, *sizes)
    attentions = "encoder.down.2.attn.0 encoder.mid.attn_1 decoder.mid.attn_1 decoder.up.2.attn.0"
    for name in [*attentions.split(), "decoder.up.2.attn.1"]:
        layer(f"{name}.norm", 64)
        for part in ("q", "k", "v", "proj_out"):
            layer(f"{name}.{part}", 64, 64, 1, 1)
    for name, shape in {
        "encoder.conv_in": (32, 3, 3, 3),
        "encoder.down.0.downsample.conv": (32, 32, 3, 3),
        "encoder.down.1.downsample.conv": (32, 32, 3, 3),
        "encoder.norm_out": (64,),
        "encoder.conv_out": (8, 64, 3, 3),
        "quant_conv": (6, 8, 1, 1),
        "post_quant_conv": (8, 6, 1, 1),
        "decoder.conv_in": (64, 8, 3, 3),
        "decoder.up.2.upsample.conv": (64, 64, 3, 3),
        "decoder.up.1.upsample.conv": (32, 32, 3, 3),
        "decoder.norm_out": (32,),
        "decoder.conv_out": (3, 32, 3, 3),
        "loss.discriminator.main.0": (4, 3, 4, 4),
    }.items():
        layer(name, *shape)
    return shapes


def state_dict():
    return {
        name: torch.tensor(
            np.random.RandomState(zlib.crc32(name.encode())).randn(*shape) / np.prod(shape[1:]) ** 0.5
        ).float()
        for name, shape in _layout().items()
    }


def picture():
    return np.random.RandomState(0).randint(0, 256, (1, 16, 16, 3)).astype(np.uint8)
