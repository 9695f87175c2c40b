"""Writes a model or an adapter that `transformers` and `peft` load on their own."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from runyard.base.errors import UserError
from runyard.recipes.llm import loading
from runyard.recipes.llm.builder import Builder
from runyard.recipes.llm.origin import ADAPTER_WEIGHTS, NOTES
from runyard.train.weights.files import read_tensors, write_tensors


def write_merged(builder: Builder, folder: Path, uses_template: bool) -> None:
    model = builder.merged()
    model.generation_config = _generation_config(builder)
    model.save_pretrained(folder)
    _write_common(builder, folder, {"uses_template": uses_template})


def write_adapter(builder: Builder, folder: Path, uses_template: bool) -> None:
    if builder.adapter is None or builder.config.model.lora is None:
        raise UserError("this run trained all weights, so it has no adapter. Leave out --adapter.")
    if builder.base is None:
        raise UserError(
            "this adapter's base is another run's checkpoint, which PEFT cannot load. Leave out --adapter, "
            "or export that run and train the adapter from its folder."
        )
    with torch.device("meta"):
        settings = builder.build("fp32").model.peft_config["default"]
    location = builder.base.location
    name, _, revision = (location, "", "") if os.path.isdir(location) else location.partition("@")
    settings.base_model_name_or_path, settings.revision = name, revision or None
    settings.lora_dropout, settings.inference_mode = builder.config.model.lora.dropout, True
    settings.save_pretrained(folder)
    tensors = read_tensors(builder.origin.source.weight_files())
    own = {loading.peft_name(name): tensor for name, tensor in tensors if loading.is_adapters(name)}
    write_tensors(folder / ADAPTER_WEIGHTS, own)
    _generation_config(builder).save_pretrained(folder)
    _write_common(builder, folder, {"uses_template": uses_template, "base_digest": builder.base.digest})


def _generation_config(builder: Builder) -> GenerationConfig:
    tokenizer, stop_ids = builder.template.tokenizer, builder.template.stop_ids
    pad = stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return GenerationConfig(bos_token_id=tokenizer.bos_token_id, eos_token_id=stop_ids, pad_token_id=pad)


def _write_common(builder: Builder, folder: Path, notes: dict[str, Any]) -> None:
    builder.template.tokenizer.save_pretrained(folder)
    (folder / NOTES).write_text(json.dumps(notes, indent=1), encoding="utf-8")
