"""Builds a `transformers` model with its adapter, and finds each of its tensors in a source."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.initialization import no_init_weights

from runyard.base.errors import UserError
from runyard.data.order import derive_seed
from runyard.recipes.llm.origin import ADAPTER_WEIGHTS, Origin, read_json, source_of
from runyard.train.memory import is_out_of_memory
from runyard.train.weights.files import read_tensors
from runyard.train.weights.masters import stored_tensors
from runyard.train.weights.source import Source

PREFIX = "model."  # of a `transformers` name in a checkpoint
PEFT_PREFIX = "base_model.model."

_ADAPTERS_OWN = re.compile(
    r"\.(lora_(?:embedding_)?[AB]|trainable_tokens_delta)(?:\.default)?(?=\.weight$|$)"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?=\.)")
_ALIKE = 0.999  # the cosine between two embeddings that only weight decay and the softmax have moved


def architecture(origin: Origin, *, trust_remote_code: bool) -> tuple[Any, str | None]:
    """The model's config, and the place of its code if `transformers` has none for it."""
    transformers.logging.disable_progress_bar()
    source = Source(origin.definition, origin.source.name, is_checkpoint=False)
    settings, path = read_json(source, "config.json"), source.file("config.json")
    if path is None:
        raise UserError(f"{origin.definition} has no config.json.")
    if settings.get("quantization_config"):
        raise UserError(f"{origin.definition} is quantized, and cannot be trained. Name the original model.")
    has_code = "AutoModelForCausalLM" in settings.get("auto_map", {})
    code = (origin.notes.get("code") or _pinned(origin.definition, path.parent.name)) if has_code else None
    if not trust_remote_code:
        if has_code and settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"{code} comes with Python code of its own, which would run with your rights. Read it, "
                "and then add model.trust_remote_code=true."
            )
        code = None
    try:
        config = AutoConfig.from_pretrained(**_arguments(code or str(path.parent), bool(code)))
    except (ValueError, KeyError, OSError) as error:
        raise UserError(f"{path} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (
        is_encoder or config.is_encoder_decoder
    )
    if not (code or is_causal):
        raise UserError(f"{source.name} is a {config.model_type} model, not a causal language model.")
    return config, code


def empty_model(config: Any, code: str | None, dtype: torch.dtype) -> Any:
    """Its weights have no values yet."""
    config = copy.deepcopy(config)  # a model keeps its kind of attention there
    with no_init_weights():
        if code is None:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        else:  # `from_config` would not keep to the revision
            kind: Any = get_class_from_dynamic_module(
                config.auto_map["AutoModelForCausalLM"], **_arguments(code, True)
            )
            kind.register_for_auto_class("AutoModelForCausalLM")  # an export then has the code too
            model = kind._from_config(config, dtype=dtype)
    model.tie_weights()
    model.generation_config = GenerationConfig()  # no penalty or cut-off that the options do not show
    return model


def tensors_of(origin: Origin, code: str | None) -> Iterator[tuple[str, Tensor]]:
    """All of the source and its base. An adapter's are named as in a checkpoint, the rest without PEFT."""
    if origin.base is not None:
        yield from _pretrained(source_of(origin.base), code)
    if origin.source.is_checkpoint:
        for name, tensor in read_tensors(origin.source.weight_files()):
            yield (name if is_adapters(name) else plain_name(name)), tensor
    elif origin.adapter is None:
        yield from _pretrained(origin.source, code)
    else:
        for name, tensor in read_tensors(origin.source.tensor_files(ADAPTER_WEIGHTS)):
            if not is_adapters(name):
                raise UserError(f"{origin.source.name} has '{name}', which is not part of a LoRA adapter.")
            yield PREFIX + _ADAPTERS_OWN.sub(r".\1.default", name.removeprefix(PEFT_PREFIX)), tensor


def placed(
    tensors: Iterator[tuple[str, Tensor]],
    shapes: Mapping[str, torch.Size],
    new_adapter: tuple[list[int], int] | None,
) -> Iterator[tuple[str, Tensor]]:
    """Under the names in `shapes`. A new adapter, given as its tokens and a seed, gets its first values."""
    names = {plain_name(name): name for name in shapes if not is_adapters(name)}
    for plain, tensor in tensors:
        name = names.get(plain, plain)
        if name not in shapes and name.endswith("lm_head.weight"):
            raise UserError(
                "the model has its own output layer. Set tie_word_embeddings to false in its config.json."
            )
        yield name, tensor
        rows = name.replace("base_layer.weight", "trainable_tokens_delta.default")
        if new_adapter and rows != name and rows in shapes:
            yield rows, tensor[new_adapter[0]]
    for name, shape in shapes.items():
        if new_adapter and (kind := _ADAPTERS_OWN.search(name)) and kind[1].startswith("lora"):
            yield name, _first_values(kind[1], shape, derive_seed(new_adapter[1], name))


def is_adapters(name: str) -> bool:
    return _ADAPTERS_OWN.search(name) is not None


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def peft_name(name: str) -> str:
    return PEFT_PREFIX + _ADAPTERS_OWN.sub(r".\1", name.removeprefix(PREFIX))


def untrained_tokens(origin: Origin, config: Any, tokens: list[int]) -> list[int]:
    """Those whose embedding is all but zero or all but parallel to another's, which LoRA cannot mend."""
    holder = origin.source if origin.base is None else source_of(origin.base)
    size, found = config.get_text_config().vocab_size, set()
    tokens = [token for token in tokens if token < size]
    for _, table in read_tensors(holder.weight_files()):
        if tokens and table.ndim == 2 and len(table) == size:
            rows = table[tokens].float()
            cosines = torch.cat(
                [F.normalize(part.float()) @ F.normalize(rows).T for part in table.split(8192)]
            )
            is_small = rows.norm(dim=1) < 0.01 * table[:8192].float().norm(dim=1).median()
            is_untrained = is_small | ((cosines > _ALIKE).sum(0) > 1)
            found |= {token for token, flag in zip(tokens, is_untrained, strict=True) if flag}
    return sorted(found)


def _first_values(kind: str, shape: torch.Size, seed: int) -> Tensor:
    """As in PEFT, but the same whatever else the process has drawn."""
    values, generator = torch.zeros(shape, device="cpu"), torch.Generator().manual_seed(seed)
    if kind == "lora_A":
        values.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
    elif kind == "lora_embedding_B":
        values.normal_(generator=generator)
    return values


def _pretrained(source: Source, code: str | None) -> Iterator[tuple[str, Tensor]]:
    """`transformers` renames and joins them to suit its version. Most stay mapped from their files."""
    folder = str(source.weight_files()[0].parent)
    source.file("config.json")
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            **_arguments(source.location if code else folder, bool(code)),
            use_safetensors=True,
            output_loading_info=True,
        )
    except (ValueError, OSError, RuntimeError, safetensors.SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{source.name} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    model, report = loaded
    if report["missing_keys"]:
        raise UserError(f"{source.name} lacks the tensor '{min(report['missing_keys'])}'.")
    return ((PREFIX + name, tensor.detach()) for name, tensor in stored_tensors(model).items())


def _pinned(location: str, commit: str) -> str:
    return location if os.path.isdir(location) else f"{location.partition('@')[0]}@{commit}"


def _arguments(location: str, trust_remote_code: bool) -> dict[str, Any]:
    name, _, revision = (location, "", "") if os.path.isdir(location) else location.partition("@")
    return {
        "pretrained_model_name_or_path": name,
        "revision": revision or "main",
        "trust_remote_code": trust_remote_code,
    }
