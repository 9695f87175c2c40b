"""Next-token prediction on text. Torch is imported only where a model is needed, so preparing is quick."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data import token_cache, tokenizers
from runyard.data.formats import DOCUMENT_FORMATS, format_of
from runyard.data.splits import split_settings
from runyard.data.token_cache import Corpus
from runyard.data.token_files import holds_tokens, read_tokens
from runyard.data.tokenizers import Ids, Tokenizer
from runyard.nn.architecture import Architecture
from runyard.recipes.gpt2 import export
from runyard.recipes.gpt2.config import BPE_SIZE, GPT2Config
from runyard.recipes.gpt2.inherit import inherited_architecture, inherited_tokenizer, kind_for_tokens
from runyard.recipes.gpt2.windows import Windows, hold_back
from runyard.train.batches import Batch, Draw
from runyard.train.config import SPLITS, stage_mismatch
from runyard.train.recipe import Recipe, Row
from runyard.train.sampling import Sampling
from runyard.train.weights.source import ForeignState, Source

if TYPE_CHECKING:
    from torch import Tensor, nn

    from runyard.nn.models.gpt import GPT

_PREVIEW_TOKENS = 64


class GPT2Recipe(Recipe[GPT2Config]):
    Config = GPT2Config
    bf16_weights = True
    fixed_shapes = True
    pure_batches = True

    architecture: Architecture  # comes with the source; without one, `prepare` makes it

    def __init__(self, config: GPT2Config, source: Source | None = None) -> None:
        super().__init__(config, source)
        self.windows: dict[str, Windows] = {}
        self._tokenizer: Tokenizer | None = None
        if source is not None:
            self.architecture = inherited_architecture(config, source, self.assets)
            self.assets["tokenizer"], self._tokenizer = inherited_tokenizer(
                config, source, self.assets, self.architecture.vocab_size
            )

    @property
    def tokenizer(self) -> Tokenizer:
        """GPT-2's is fetched at its first use, since training on token files needs none."""
        if self._tokenizer is None and self.assets["tokenizer"] == "gpt2":
            self._tokenizer = tokenizers.gpt2()
        if self._tokenizer is None:
            raise UserError(
                f"{self.source.name if self.source else 'this model'} has no {tokenizers.FILE} for its "
                f"{self.architecture.vocab_size:,} tokens, so it takes token files and cannot read or write "
                "text. Put its tokenizer in its folder, or set data.tokenizer=bytes if the ids are bytes."
            )
        return self._tokenizer

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        data = self.config.data
        corpora = {
            split: Corpus.of_split(f"data.{split}", split_settings(data.patterns), data.encoding, data.field)
            for split in self.splits_to_read(splits)
        }
        if self.source is None:
            self.architecture = self.config.model.shape(self._new_vocabulary(corpora["train"]))
            if self.architecture.ngrams == 1 and self.architecture.ngram_rows != Architecture.ngram_rows:
                notice("warning: model.ngram_rows has no effect unless model.ngrams is above 1.")
        if "train" in splits and (
            mismatch := stage_mismatch(self.config.parallel.stages, self.architecture.layers)
        ):
            raise UserError(mismatch)  # `plan` cannot know the depth of train.init_from
        context, stride = self.architecture.context, self.config.eval.stride
        if stride is not None and (stride > context or context < 2):
            raise UserError(f"eval.stride={stride} would skip tokens: the model's context is {context}.")
        for split, corpus in corpora.items():
            if holds_tokens(corpus):
                tokens = read_tokens(corpus, self.architecture.vocab_size, data.dtype)
            else:
                tokens = token_cache.tokenize(corpus, self.tokenizer)
            number = self._held_back(tokens) if split == "train" else 0
            kept, held = hold_back(tokens, number, at_end=self._validates_on_the_end(corpus))
            self._check_length(corpus, len(tokens), len(kept), context if split == "train" else 1)
            self.windows[split] = Windows(kept, context, stride)
            if number:
                self.windows["valid"] = Windows(held, context, stride)
        return {corpus.key: corpus.recorded_fingerprint() for corpus in corpora.values()}

    def size(self, split: str) -> int:
        return self.windows[split].count(training=split == "train") if split in self.windows else 0

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        return self.windows[draw.stream].batch(draw)

    def build_model(self) -> nn.Module:
        from runyard.recipes.gpt2.model import build

        return build(self.architecture, self.config.model)

    def weights(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        from runyard.nn.convert.hf_gpt2 import from_hugging_face
        from runyard.recipes.gpt2 import tensorflow_run

        tensors = tensorflow_run.weights(source) if source.is_tensorflow else super().weights(source)
        if not source.is_checkpoint:
            tensors = from_hugging_face(tensors, tied=self.architecture.tie_embeddings)
        for name, tensor in tensors:
            yield name, tensor[: self.architecture.context] if name == "embed.positions.weight" else tensor

    def check_source(self, source: Source) -> None:
        if not source.has_training_state:  # a checkpoint's checksums and architecture were already checked
            super().check_source(source)

    def foreign_state(self, source: Source) -> ForeignState:
        if not source.is_tensorflow:
            raise source.only_weights()
        from runyard.recipes.gpt2 import tensorflow_run

        return tensorflow_run.training_state(source, self.config.optim)

    def save_assets(self, folder: Path) -> None:
        self.assets["architecture"] = dataclasses.asdict(self.architecture)
        super().save_assets(folder)
        if self._tokenizer is not None:
            self._tokenizer.save(folder)

    def export(self, source: Source, folder: Path) -> None:
        if departures := export.departures(self.architecture):
            notice(
                f"warning: transformers cannot load this model, since GPT-2 has no {', '.join(departures)}. "
                "It is written in runyard's own form, which train.init_from takes."
            )
            super().export(source, folder)
            return
        model, end = self.config.model, None
        if self.assets["tokenizer"] is not None:
            export.write_tokenizer(folder, self.tokenizer, self.architecture.context)
            end = self.tokenizer.separator
        settings = {
            "embd_pdrop": model.dropout_on("embedding"),
            "attn_pdrop": model.dropout_on("attention"),
            "resid_pdrop": model.dropout_on("residual"),
            "bos_token_id": end,
            "eos_token_id": end,
        }
        export.write_model(folder, source, self.architecture, settings)

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        loss = super().summarize(rows)["loss"]
        tokens = sum(row["loss"][1] for row in rows)
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss), "tokens": tokens}

    def sample(self, model: nn.Module, options: Sampling) -> list[str]:
        import torch

        from runyard.nn.decoding import generate

        tokenizer = self.tokenizer
        prompts = torch.tensor([self._prompt_ids(options.prompt)] * options.count)
        without_text = range(tokenizer.unknown or tokenizer.size, self.architecture.vocab_size)
        continuations = generate(
            cast("GPT", model),
            prompts.to(next(model.parameters()).device),
            options.length,
            seed=options.seed,
            temperature=options.temperature,
            top_k=options.top_k or None,
            top_p=options.top_p,
            banned=without_text,
        )
        return [options.prompt + tokenizer.decode(ids) for ids in continuations.tolist()]

    def previews(self, model: nn.Module) -> dict[str, str]:
        if self._tokenizer is None:  # training on token files fetches none
            return {}
        length = min(_PREVIEW_TOKENS, self.architecture.context - 1)
        return {"text": self.sample(model, Sampling(length=length))[0]} if length else {}

    def _new_vocabulary(self, corpus: Corpus) -> int:
        """Settles the tokenizer, and returns the model's number of tokens."""
        kind, size = self.config.data.tokenizer, self.config.model.vocab_size
        if holds_tokens(corpus) and kind != "bytes":
            size = size or Architecture.vocab_size
            self.assets["tokenizer"] = kind_for_tokens(size)
            if kind != "gpt2":
                notice(
                    f"warning: data.train is tokenized already, so data.tokenizer={kind} does not apply. The "
                    f"model has {size:,} tokens (model.vocab_size)."
                )
            return size
        self._tokenizer, self.assets["tokenizer"] = self._new_tokenizer(corpus), kind
        if size is not None and size < self._tokenizer.size:
            raise UserError(
                f"data.tokenizer={kind} has {self._tokenizer.size:,} tokens, but model.vocab_size={size}."
            )
        return size or self._tokenizer.size

    def _new_tokenizer(self, corpus: Corpus) -> Tokenizer:
        match self.config.data.tokenizer:
            case "chars":
                return token_cache.fit_characters(corpus)
            case "bpe":
                self.assets["bpe_size"] = self.config.data.vocab_size or BPE_SIZE  # a short text gives fewer
                return token_cache.fit_byte_pairs(corpus, self.assets["bpe_size"])
            case "bytes":
                return tokenizers.Bytes()
            case _:
                return tokenizers.gpt2()

    def _held_back(self, tokens: Ids) -> int:
        data = self.config.data
        if data.valid or not data.valid_fraction:
            return 0
        share = max(2, math.ceil(round(len(tokens) * data.valid_fraction, 6)))
        return min(share, data.max_held_back_tokens or share, len(tokens))

    def _validates_on_the_end(self, corpus: Corpus) -> bool:
        """Documents may be sorted by subject or language. One running text is scored as others score it."""
        if self.config.data.valid_from != "auto":
            return self.config.data.valid_from == "end"
        return len(corpus.files) == 1 and format_of(corpus.files[0]) not in DOCUMENT_FORMATS

    def _check_length(self, corpus: Corpus, total: int, kept: int, window: int) -> None:
        if kept > window:
            return
        held = f", of which {total - kept:,} are held back for validation" if kept < total else ""
        remedy = f", or set model.context={kept - 1} or less" if kept > 1 else ""
        raise UserError(
            f"{corpus.key}: {corpus.name} is too short for one window, which takes {window + 1:,} "
            f"tokens. It has {total:,}{held}. Give more text{remedy}."
        )

    def _prompt_ids(self, prompt: str) -> list[int]:
        tokenizer = self.tokenizer
        if not prompt:  # begin as a document or a line would
            start = tokenizer.encode("\n")[0] if tokenizer.separator is None else tokenizer.separator
            return [0 if start == tokenizer.unknown else int(start)]
        ids = tokenizer.encode(prompt).tolist()
        if tokenizer.unknown in ids:
            letter = prompt[ids.index(tokenizer.unknown)]
            raise UserError(f"the prompt has {letter!r}, which was not in the text that this model learned.")
        return ids
