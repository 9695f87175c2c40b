"""Fine-tuning on conversations, plain text or preferences."""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.chat.dataset import ChatData, load_chat
from runyard.data.chat.tokens import Sample
from runyard.data.files import fingerprint
from runyard.data.order import derive_seed
from runyard.data.splits import files_of_split, split_settings
from runyard.recipes.llm import reference
from runyard.recipes.llm.config import LLMConfig
from runyard.recipes.llm.origin import Base, pinned
from runyard.recipes.llm.settings import CPU_PASS_TOKENS, GPU_PASS_TOKENS
from runyard.recipes.llm.tree import cut_into_passes
from runyard.train.batches import Batch, Draw
from runyard.train.config import SPLITS
from runyard.train.recipe import Infer, Recipe, Row
from runyard.train.sampling import Sampling, option
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    from torch import Tensor, nn

    from runyard.recipes.llm.model import LanguageModel

_PREVIEWS, _PREVIEW_TOKENS = 2, 48
_REFERENCE_PAIRS = 8  # at most in a pass, whatever the layout, so that the reference does not depend on it


@dataclass(frozen=True, kw_only=True)
class Asking(Sampling):
    prompt: str = option("", "The user's message, or the text to continue if the run trained on bare texts.")
    system: str | None = option(None, "A system prompt, in place of the template's own.")
    raw: bool = option(False, "Continue the prompt as it is, without the chat template.")


class LLMRecipe(Recipe[LLMConfig]):
    Config = LLMConfig
    Options = Asking
    pure_batches = True  # DPO's reference is scored before training

    def __init__(self, config: LLMConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        if missing := [name for name in ("transformers", "peft") if not importlib.util.find_spec(name)]:
            raise UserError(f"the llm recipe needs {' and '.join(missing)}: pip install 'runyard[llm]'")
        if source is None:
            raise UserError(
                "the llm recipe fine-tunes a model. Name it, as in "
                "train.init_from=HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        from runyard.recipes.llm.builder import Builder

        self.builder = Builder(config, source)
        self.template = self.builder.template
        self.uses_template: bool = self.builder.origin.notes.get("uses_template", True)
        self._reference = reference.Reference()
        self._device, self._precision = "cpu", "fp32"
        self._matches_answers = bool(config.eval.exact_match)

    # Data

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        config, fingerprints = self.config, {}
        for split in self.splits_to_read(splits):
            files = files_of_split(f"data.{split}", split_settings(config.data.patterns))
            fingerprints[f"data.{split}"] = fingerprint(files)
            data = load_chat(files, self.template, config.data, config.objective, self.builder.context)
            notice(f"data.{split}: {data.summary()}.")
            self.samples[split] = data
            if split == "train":
                self.uses_template = data.uses_template
                if not config.data.valid:
                    self.samples["train"], self.samples["valid"] = data.split(
                        config.data.valid_fraction, at_end=config.data.valid_from == "end"
                    )
        if "train" in splits and self.size("train") and self.uses_template:
            notice(f"The chat template is {self.template.origin}.")
            self.builder.train_chat_tokens()
        return fingerprints

    def micro_batches(self, draw: Draw, size: int) -> list[Draw]:
        usual = CPU_PASS_TOKENS if self._device == "cpu" else GPU_PASS_TOKENS
        samples = self.samples["train" if draw.training else draw.stream]
        sequences = ([tokens.ids for tokens in samples[index]] for index in draw.ids)
        return draw.split(cut_into_passes(sequences, size, self.config.model.pass_tokens or usual))

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        samples = self.drawn(draw)
        seed = derive_seed(draw.seed, "dropout", draw.step) if draw.step is not None else None
        inputs: dict[str, Any] = {"samples": samples, "seed": seed}
        if self.config.objective == "dpo":
            inputs |= {"reference": self._reference.of(samples), "beta": self.config.dpo.beta}
            return Batch(inputs, len(samples))
        return Batch(inputs, sum(int(tokens.trained.sum()) for sample in samples for tokens in sample))

    # Model

    def use_hardware(self, device: str, precision: str) -> None:
        self._device, self._precision = device, precision

    def build_model(self) -> nn.Module:
        return self.builder.build(self._precision)

    def weights(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        return self.builder.tensors()

    def rebuilds_frozen(self) -> bool:
        return self.builder.base is not None

    def check_source(self, source: Source) -> None:
        self.builder.check()

    def save_assets(self, folder: Path) -> None:
        self.assets |= {**self.builder.save(folder), "uses_template": self.uses_template}
        super().save_assets(folder)
        if self.config.objective == "dpo":
            self._reference.save(folder)

    def export(self, source: Source, folder: Path, *, adapter: bool = False) -> None:
        from runyard.recipes.llm.export import write_adapter, write_merged

        (write_adapter if adapter else write_merged)(self.builder, folder, self.uses_template)

    # DPO's reference

    def before_training(self, infer: Infer, steps: range) -> None:
        source = self.builder.origin.source
        saved = source.file(reference.FILE) if source.continued else None
        if (
            not source.continued
            or "start" not in self.assets
            or (self.config.objective == "dpo" and not saved)
        ):
            self.assets["start"] = dataclasses.asdict(pinned(source))
        if self.config.objective == "dpo":
            self._reference = reference.Reference(saved)
            # Any stretch of two epochs holds a whole one.
            is_whole = len(steps) >= 2 * self.steps_per_epoch()
            tried = [0] * bool(steps and self.config.train.micro_batch_size == "auto")
            drawn = (
                int(each) for step in itertools.chain(steps, tried) for each in self.draw("train", step).ids
            )
            wanted = range(self.size("train")) if is_whole else list(dict.fromkeys(drawn))
            self._score_reference(infer, wanted, model_is_it=saved is None)

    def before_evaluating(self, infer: Infer) -> None:
        self._matches_answers = self.config.eval.exact_match is not False and self.config.objective != "text"
        if self.config.objective == "dpo":
            self._reference = reference.Reference(self.builder.origin.source.file(reference.FILE))
            self._score_reference(infer, [], model_is_it=False)

    def _score_reference(self, infer: Infer, training_ids: Sequence[int], *, model_is_it: bool) -> None:
        draws: list[Draw] = []
        for split in filter(self.size, SPLITS):
            wanted = training_ids if split == "train" else range(self.size(split))
            ids = [each for each in wanted if self.samples[split][each] not in self._reference]
            draws += self.micro_batches(Draw(split, ids, ids, seed=0), _REFERENCE_PAIRS)
        if not draws:
            return
        notice(f"Scoring {sum(map(len, draws)):,} pairs with the reference model.")
        start = None if model_is_it else self._starting_model()

        def score(draw: Draw, model: nn.Module) -> list[Row]:
            scores = (start or model)(self.drawn(draw), only_scores=True)["scores"]
            return [{"scores": row} for row in scores.tolist()]

        pairs = (pair for draw in draws for pair in self.drawn(draw))
        for pair, row in zip(pairs, infer(draws, score), strict=True):
            self._reference.add(pair, row["scores"])

    def _starting_model(self) -> nn.Module:
        from runyard.recipes.llm.builder import Builder

        start = Base(**self.assets["start"])
        try:
            source = Source.named(start.location)
            is_there = pinned(source).digest == start.digest
        except UserError:
            is_there = False
        if not is_there:
            raise UserError(
                f"these pairs are new to the run, and its reference model is no longer in {start.location}. "
                "Put it back, or start a new run with train.init_from, which is then the reference."
            )
        return Builder.as_stored(self.config, source).loaded().to(self._device)

    # Results

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        rows = []
        for part in self.micro_batches(draw, len(draw)):
            rows += super().evaluate(part, model)
        if self._matches_answers:
            from runyard.recipes.llm.generation import exact_matches

            cases = [self._last_exchange(sample) for sample in self.drawn(draw)]
            whole = [case for case in cases if case[1][-1] in self.template.stop_ids]  # not cut short
            if whole:
                matches = exact_matches(cast("LanguageModel", model), self.template, whole, self.config.eval)
                rows.append({"exact_match": (sum(matches), len(matches))})
        return rows

    def _last_exchange(self, sample: Sample) -> tuple[list[int], list[int]]:
        if self.config.objective == "text":
            start = min(len(sample[0].ids) // 2, _PREVIEW_TOKENS)
            return sample[0].ids[:start].tolist(), sample[0].ids[start:].tolist()
        return sample[0 if self.config.objective == "dpo" else -1].last_answer()

    def previews(self, model: nn.Module) -> dict[str, str]:
        from runyard.recipes.llm.generation import generate

        network, previews = cast("LanguageModel", model), {}
        for number, sample in enumerate(cast(ChatData, self.samples["valid"])[:_PREVIEWS], 1):
            prompt, _ = self._last_exchange(sample)
            length = min(_PREVIEW_TOKENS, network.limit - len(prompt))
            [answer] = generate(network, [prompt], self.template.stop_ids, length)
            previews[f"answer-{number}"] = self.template.decode(prompt + answer)
        return previews

    def sample(self, model: nn.Module, options: Asking) -> list[str]:
        from runyard.recipes.llm.generation import text_of

        is_bare = options.raw or not self.uses_template
        if is_bare and options.system is not None:
            raise UserError("--system needs the chat template, which this prompt does not go through.")
        if not (is_bare or options.prompt):
            raise UserError(
                "give the user's message with --prompt, or talk to the model with `runyard chat`."
            )
        messages = [*opening(options.system), {"role": "user", "content": options.prompt}]
        prompt = (
            self.template.prompt_ids(options.prompt if is_bare else messages) or self.template.stop_ids[:1]
        )
        answers = self.answers(model, [prompt] * options.count, options)
        shown = prompt[len(self.template.start_ids) :] if is_bare and options.prompt else []
        return [text_of(shown + answer, self.template) for answer in answers]

    def answers(
        self, model: nn.Module, prompts: list[list[int]], options: Sampling, **watch: Any
    ) -> list[list[int]]:
        from runyard.recipes.llm.generation import generate

        network = cast("LanguageModel", model)
        if (room := network.limit - len(prompts[0])) < 1:
            raise UserError(
                f"the prompt has {len(prompts[0]):,} tokens, and the model takes {network.limit:,} in all."
            )
        return generate(
            network,
            prompts,
            self.template.stop_ids,
            min(options.length, room),
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            **watch,
        )


def opening(system: str | None) -> list[dict[str, str]]:
    """The messages before the user's first."""
    return [] if system is None else [{"role": "system", "content": system}]
