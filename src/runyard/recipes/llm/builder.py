"""The model that the settings and the source call for: its architecture, template, adapter and weights."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.chat.template import ChatTemplate
from runyard.data.hub_tokenizer import load_tokenizer
from runyard.recipes.llm import loading, lora
from runyard.recipes.llm.config import LLMConfig
from runyard.recipes.llm.model import LanguageModel
from runyard.recipes.llm.network import depends_on_length, limit_of
from runyard.recipes.llm.origin import adapter_for, checked_base, origin_of
from runyard.recipes.llm.settings import LEAN_UNDER_LORA, Lora
from runyard.train.weights.masters import HALVES, load_weights, stored_tensors
from runyard.train.weights.source import Source

_TEMPLATE_SETTINGS = {"template", "template_options", "date"}


class Builder:
    def __init__(self, config: LLMConfig, source: Source) -> None:
        self.config, settings = config, config.model
        self.origin = origin = origin_of(source, settings.base)
        if settings.base and origin.base is None and not source.is_checkpoint:
            raise UserError(f"model.base is for an adapter, and {source.name} is a whole model.")
        self.adapter = adapter_for(settings.lora, origin) if settings.lora else None
        if source.continued and (self.adapter is None) != (origin.adapter is None):
            raise UserError(
                f"model.lora cannot be added or removed in mid-training, as it would be from {source.name}. "
                "Start a new run with train.init_from."
            )
        base = checked_base(origin) if self.adapter or origin.base else None
        self.base = base if self.adapter else None  # what checkpoints name, in place of storing it
        self.architecture, self.code = loading.architecture(
            origin, trust_remote_code=settings.trust_remote_code
        )
        self.context = min(settings.context, limit_of(self.architecture))
        if config.parallel.shard and depends_on_length(self.architecture, self.context):
            raise UserError(
                "this model's rotary positions change with the length of the input, which parallel.shard "
                "cannot follow. Lower model.context to its original length, or use parallel.shard=false."
            )
        self.template = self._template()
        self._shapes: dict[str, torch.Size] = {}
        self._peft_model: Any = None

    @classmethod
    def as_stored(cls, config: LLMConfig, source: Source) -> Self:
        """With an adapter if the source has one."""
        has_adapter = origin_of(source, config.model.base).adapter is not None
        changes = {"lora": Lora()} if has_adapter else {"lora": None, "base": None}
        stored = config.model_copy(update={"model": config.model.model_copy(update=changes)})
        return cls(stored, dataclasses.replace(source, continued=False))

    def _template(self) -> ChatTemplate:
        source, base = self.origin.source, self.origin.base
        holder = base.location if base and source.file("tokenizer_config.json") is None else source.location
        tokenizer = load_tokenizer(holder, trust_remote_code=self.config.model.trust_remote_code)
        if self.origin.notes.get("template") == self._template_settings():  # its file may be gone
            template = ChatTemplate(tokenizer, tokenizer.chat_template, "the checkpoint's")
        else:
            template = ChatTemplate.of(tokenizer, self.config.data)
        tokenizer.chat_template = template.text
        return template

    def _template_settings(self) -> dict[str, Any]:
        return self.config.data.model_dump(include=_TEMPLATE_SETTINGS)

    def train_chat_tokens(self) -> None:
        """Have a new adapter train the embeddings of the template's tokens that the base never learned."""
        if self.adapter is None:
            return
        found = loading.untrained_tokens(self.origin, self.architecture, self.template.control_ids)
        if not (lacking := [token for token in found if token not in self.adapter.tokens]):
            return
        names = " and ".join(self.template.decode([token]) for token in lacking)
        if self.origin.adapter is None:
            self.adapter = dataclasses.replace(self.adapter, tokens=lacking)
            notice(
                f"The base model never learned {names}, so the embeddings of these tokens are trained too."
            )
        else:
            notice(f"warning: neither the base nor its adapter has learned {names}. Try data.template=plain.")

    def build(self, precision: str) -> LanguageModel:
        """Without its weights. Frozen ones are in the type that passes compute in."""
        dtype = HALVES.get(precision, torch.float32) if self.adapter else torch.float32
        inner = loading.empty_model(self.architecture, self.code, dtype)
        dropout = None
        if self.adapter and (settings := self.config.model.lora):
            self._peft_model = lora.add_adapter(inner, self.adapter)
            dropout = lora.speed_up(inner, settings.dropout)
        model = LanguageModel(inner, dropout, self.context, packing=self.config.model.packing)
        if self.base and precision == "fp32" and not self.config.parallel.shard:
            model.will_narrow = self.architecture.model_type in LEAN_UNDER_LORA
        self._shapes = {name: tensor.shape for name, tensor in stored_tensors(model).items()}
        return model

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """For the model that `build` last made."""
        if self.origin.adapter and not self.adapter:
            merged = self.as_stored(self.config, self.origin.source).merged()
            return ((loading.PREFIX + name, tensor) for name, tensor in stored_tensors(merged).items())
        new = (
            (self.adapter.tokens, self.config.train.seed)
            if self.adapter and not self.origin.adapter
            else None
        )
        return loading.placed(loading.tensors_of(self.origin, self.code), self._shapes, new)

    def check(self) -> None:
        with torch.device("meta"):
            model = self.build("fp32")
        load_weights(model, self.tensors(), self.origin.source.name, into={})
        rows = model.model.get_input_embeddings().weight.shape[0]
        if beyond := [token for token in self.template.control_ids if token >= rows]:
            raise UserError(
                f"the model has no embedding for the template's {self.template.decode(beyond[:1])}."
            )

    def loaded(self) -> LanguageModel:
        """In float32."""
        model = self.build("fp32")
        load_weights(model, self.tensors(), self.origin.source.name)
        return model.eval()

    def merged(self) -> Any:
        """The plain `transformers` model, in float32."""
        inner = self.loaded().model
        if self.adapter:
            lora.untie_if_adapted(inner)
            inner = self._peft_model.merge_and_unload()
        return inner

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tokenizer and the architecture, and return the rest of what `origin_of` reads."""
        self.template.tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(self.architecture.to_json_string(), encoding="utf-8")
        return {
            "adapter": self.adapter and dataclasses.asdict(self.adapter),
            "base": self.base and dataclasses.asdict(self.base),
            "code": self.code,
            "template": self._template_settings(),
        }
