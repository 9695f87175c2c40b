"""Users' recipes around the model of `transformers` that `data.train` names."""

import numpy as np
import torch
import transformers
from torch import nn

from runyard.train.batches import Batch
from runyard.train.recipe import Recipe

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def save_base(folder, kind="llama", seed=0, dtype=torch.float32, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes, **HEADS, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return str(folder)


class Tuned(nn.Module):
    """Beside the pretrained part there is a frozen one that only its seed could make again."""

    def __init__(self, body):
        super().__init__()
        self.body, self.noise = body, nn.Embedding(40, 40).requires_grad_(False)

    def forward(self, ids):
        logits = self.body(ids[:, :-1]).logits.float() + self.noise(ids[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")


class Whole(Recipe):
    def prepare(self, splits=()):
        ids = np.random.default_rng(0).integers(40, size=(13, 6))
        self.samples = {"train": ids[:8], "valid": ids[8:]}
        return {}

    def build_model(self):
        return Tuned(transformers.AutoModelForCausalLM.from_pretrained(self.config.data.train))

    def batch(self, draw, model):
        return Batch({"ids": np.stack(self.drawn(draw))}, count=5 * len(draw))

    def previews(self, model):
        ids = model.body.generate(torch.tensor([[3, 4]]), max_new_tokens=4, do_sample=False)
        return {"greedy": str(ids.tolist())}


class OnlyNorms(Whole):
    def build_model(self):
        model = super().build_model()
        for name, weight in model.named_parameters():
            weight.requires_grad_("layernorm" in name)
        return model


class OnItsBase(OnlyNorms):
    def bases(self, model):
        return [self.config.data.train]


class Drifting(OnItsBase):
    """One value of a frozen weight changes without gradients, as in a moving average."""

    def build_model(self):
        def drift(module, _inputs):
            module.weight.data[-1, -1] += module.training

        model = super().build_model()
        model.body.model.layers[0].mlp.train().up_proj.register_forward_pre_hook(drift)
        return model


class Watched(Whole):
    """Reports the most blocks that were whole at once in an evaluation."""

    def evaluate(self, draw, model):
        layers, whole = model.body.model.layers, []

        def count(*_):
            with torch._C.DisableTorchFunction():
                whole.append(sum(layer.mlp.up_proj.weight.untyped_storage().nbytes() > 4 for layer in layers))

        hooks = [layer.register_forward_hook(count) for layer in layers]
        rows = super().evaluate(draw, model)
        for hook in hooks:
            hook.remove()
        return [rows[0] | {"whole_blocks": (max(whole), 1)}]
