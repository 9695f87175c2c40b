"""Builds the GPT, with the settings that change how it trains but not its shape."""

import math
from typing import cast

from torch import nn

from runyard.nn.architecture import Architecture
from runyard.nn.blocks import Block
from runyard.nn.models.gpt import GPT
from runyard.recipes.gpt2.config import GPTModel


def build(shape: Architecture, config: GPTModel) -> GPT:
    model = GPT(shape, config.dropout_on("residual"))
    model.embed.dropout.p = config.dropout_on("embedding")
    for table in (model.embed.tokens, model.embed.positions):
        if table is not None:
            table.requires_grad_(not config.freeze_embeddings)
    for block in cast(list[Block], list(model.blocks)):
        block.attention.dropout = config.dropout_on("attention")
        if config.scale_by_in is not None or config.scale_by_depth is not None:
            _initialize_as_main_gpt2(block, shape.layers, config)
    return model


def _initialize_as_main_gpt2(block: Block, layers: int, config: GPTModel) -> None:
    for layer in (block.attention.qkv, block.attention.out, block.mlp.up, block.mlp.down):
        fan_in = layer.in_features if config.scale_by_in else 1
        depth = layers if config.scale_by_depth and layer is block.mlp.down else 1
        nn.init.normal_(layer.weight, std=0.02 / math.sqrt(fan_in * depth))
