"""A tiny tokenizer that has each model family's special tokens, and their templates as TRL ships them."""

import functools
import importlib.util
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from runyard.data.chat.settings import ChatSettings
from runyard.data.chat.template import ChatTemplate

SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "<|end|>", "<｜end▁of▁sentence｜>"),
]


@functools.cache
def tokenizer(splitter="bytes"):
    """It adds a BOS, and pads with its EOS. Two line breaks are one token."""
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    if splitter == "bytes":
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        letters = pre_tokenizers.ByteLevel.alphabet()
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder, letters = decoders.Metaspace(prepend_scheme="never"), [*map(chr, range(128))]
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=letters, show_progress=False)
    inner.train_from_iterator(["Say it is blue again", "\n\n", "user assistant system"] * 2, trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def template(name="plain", splitter="bytes", **settings):
    if name != "plain":
        name = str(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja")
    return ChatTemplate.of(tokenizer(splitter), ChatSettings(template=name, **settings))


def turns(*texts, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [
        {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
    ]


def answers(sample):
    """The ids before each run of targets, and that run."""
    for ids, trained in sample:
        starts = [at for at in range(1, len(ids)) if trained[at] and not trained[at - 1]]
        for start in starts:
            end = next((at for at in range(start, len(ids)) if not trained[at]), len(ids))
            yield ids[:start].tolist(), ids[start:end].tolist()


def targets(data, index=0):
    return [data.template.decode(ids) for _, ids in answers(data[index])]
