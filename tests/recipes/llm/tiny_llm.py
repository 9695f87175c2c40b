"""Tiny random models of real architectures, with a byte tokenizer, and transformers as the reference."""

import json

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from train.training import changed

from runyard.recipes.llm.recipe import LLMRecipe
from runyard.store import checkpoints
from runyard.train.engine.trainer import initial_model
from runyard.train.setup import open_recipe

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
BOS, EOS, START, END = 256, 257, 258, 259
SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # so that positions and neighbours matter
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
BOTH = ["sliding_attention", "full_attention"]
PACKED = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 20},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 20, "layer_types": BOTH, "final_logit_softcapping": 3.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "gpt2": {},
}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 16.0}
PADDED = {
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 1.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "phi3": {
        "original_max_position_embeddings": 64,
        "rope_parameters": LONG_ROPE | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
}
STORY = "Once there was a very long question, which went on and on. " * 10
EXCHANGES = [
    ["What is 2+2?", "It is 4."],
    ["What is 2+3?", "It is 5."],
    ["What is 2+2?", "It is 4.", "And twice that?", "Eight."],
    ["Hello", "Hi there!"],
    [STORY, "The end."],
    [STORY + "Why?", "Nobody knows."],
    ["Hello", "Hi there!"],
]
BASE = {
    "data": {"valid_fraction": 0},
    "train": {"steps": 3, "batch_size": 7, "log_every": 1, "precision": "fp32", "previews": False},
    "optim": {"lr": 0.01, "epsilon": 1e-4},  # a smaller epsilon makes a step of each rounding error
}
LORA = {"model.lora": {"rank": 4}}


def conversation(texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_chats(path, exchanges=EXCHANGES):
    return write_rows(path, [{"messages": conversation(texts)} for texts in exchanges])


def pairs(numbers=range(7)):
    return [
        {
            "prompt": conversation([f"What is {number}+1?"]),
            "chosen": [{"role": "assistant", "content": f"It is {number + 1}."}],
            "rejected": [{"role": "assistant", "content": "It is not my job" + "!" * number}],
        }
        for number in numbers
    ]


def save_model(folder, kind="llama", seed=0, template=CHATML, edit=None, **changes):
    """Its tokenizer and its template both add BOS, its pad token is EOS, and turns end with another token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|start|>", "<|end|>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **special
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | (PACKED | PADDED).get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    return str(folder)


def settings(model, data, changes=None):
    return changed(BASE, {"train.init_from": str(model), "data.train": str(data), **(changes or {})})


def prepared(model, data, changes=None):
    recipe = open_recipe(LLMRecipe, settings(model, data, changes), None)
    recipe.prepare()
    recipe.check_source(recipe.source)
    return recipe


def reopened(trained, changes=None):
    """The recipe and the model of a run's last checkpoint."""
    checkpoint = checkpoints.choose(trained.run, "last")
    recipe = open_recipe(LLMRecipe, changed(trained.config, changes or {}), checkpoint, continued=False)
    return recipe, initial_model(recipe).eval()


def exported(trained, folder, **options):
    recipe, _ = reopened(trained)
    folder.mkdir()
    recipe.export(recipe.source, folder, **options)
    return folder


def plain_loss(model, tokens):
    """Of one sequence, by a model of transformers or PEFT."""
    ids, trained = torch.from_numpy(tokens.ids), torch.from_numpy(tokens.trained)
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return F.cross_entropy(logits[trained[1:]], ids[trained], reduction="sum")


def load_plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
