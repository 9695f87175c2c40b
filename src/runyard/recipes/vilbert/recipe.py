"""Trains ViLBERT to answer questions. Torch is imported only where a model is needed."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.pictures.read import Stored
from runyard.data.tokenizers import FILE
from runyard.recipes.vilbert import metrics, scoring
from runyard.recipes.vilbert.answers import Answers, choose_answers
from runyard.recipes.vilbert.config import VilbertConfig
from runyard.recipes.vilbert.design import Design
from runyard.recipes.vilbert.extraction import Gallery, open_extractor
from runyard.recipes.vilbert.options import QuestionOptions
from runyard.recipes.vilbert.questions import Question
from runyard.recipes.vilbert.reading import Reader
from runyard.recipes.vilbert.regions import BOX, Regions, digest_of, padded
from runyard.recipes.vilbert.splits import (
    answerable,
    check_answers,
    fingerprint,
    hold_back,
    with_other_images,
)
from runyard.recipes.vilbert.streams import new_streams
from runyard.store.run import Run
from runyard.train.batches import Batch, Draw
from runyard.train.config import SPLITS
from runyard.train.recipe import Recipe, Row
from runyard.train.setup import total_steps
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    from torch import Tensor, nn

    from runyard.recipes.vilbert.model import Vilbert

_PREVIEWS = 8


class VilbertRecipe(Recipe[VilbertConfig]):
    Config = VilbertConfig
    Options = QuestionOptions
    bf16_weights = True
    pure_batches = True

    design: Design  # comes with the source; without one, `prepare` makes it
    gallery: Gallery

    def __init__(self, config: VilbertConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        self.metric, self.higher_is_better = config.eval.metric, config.eval.metric != "loss"
        if source is not None:
            self.design = Design.saved(config, source, self.assets)

    # Data

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        """The regions take longest, so the questions and the settings are checked first."""
        config, data, is_run = self.config, self.config.data, "train" in splits
        if is_run and config.eval.results:
            raise UserError("eval.results is for an evaluation: runyard eval RUN eval.results=FILE")
        for key, reason in data.without_effect().items() if is_run else ():
            notice(f"warning: data.{key} has no effect with {reason}.")
        reader = Reader(data)
        read = {split: reader.read(split) for split in self.splits_to_read(splits)}
        for split, questions in read.items():
            check_answers(split, questions, may_have_none=bool(config.eval.results) and split != "train")
        parts = dict(read)
        if "train" in parts and not data.valid:
            parts["train"], parts["valid"] = hold_back(parts["train"], data)
        training = parts.pop("train", [])
        answers = self._answers(training if is_run else [])
        if self.source is None:
            text, sizes = new_streams(config, (question.text for question in training))
        images = list(dict.fromkeys(question.image for questions in read.values() for question in questions))
        self.samples = {
            split: with_other_images(questions) if config.eval.shuffle_images else questions
            for split, questions in parts.items()
        }
        if is_run and training:
            self.samples["train"] = answerable(training, answers, data)
        self.gallery = Gallery(images, data, config.train.device)
        if self.source is None:
            self.design = Design(text, sizes, answers, self.gallery[images[0]].shape[1] - BOX)
        else:
            self.design = dataclasses.replace(self.design, answers=answers)
            self._check_width(self.gallery[images[0]])
        if self.size("train"):
            self._check_rates()
        found = {f"data.{split}": fingerprint(questions, self.gallery) for split, questions in read.items()}
        return found | ({"data.answers": digest_of(answers.spellings)} if data.answers else {})

    def draw(self, objective: str, step: int) -> Draw:
        draw = super().draw(objective, step)
        if self.config.data.shuffle:
            return draw
        return dataclasses.replace(draw, ids=[position % self.size("train") for position in draw.positions])

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        questions = self.drawn(draw)
        inputs = self._inputs(
            [each.text for each in questions], [self.gallery[each.image] for each in questions]
        )
        labels = self.design.answers.labels([each.answers for each in questions])
        counts = dict.fromkeys(("loss", "vqa_score", *metrics.COUNTS), len(draw))
        return Batch(
            {**inputs, "labels": labels}, int(inputs["has_token"].sum() + inputs["has_region"].sum()), counts
        )

    # Model

    def build_model(self) -> nn.Module:
        model = self._new_model()
        if self.design.text.source is not None:
            model.load_bert(self.design.text.source)
        return model

    def weights(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        """An answer that the source lacks starts as its mean answer."""
        import torch

        for name, tensor in super().weights(source):
            if name.startswith("classifier."):
                added = len(self.design.answers) - len(tensor)
                tensor = torch.cat([tensor, tensor.mean(0).expand(added, *tensor.shape[1:])])
            yield name, tensor

    def save_assets(self, folder: Path) -> None:
        self.assets = self.design.assets(self.config)
        super().save_assets(folder)
        (folder / FILE).write_text(self.design.text.tokenizer.to_str(), encoding="utf-8")

    # Optimization

    def lr_multiple(self, parameter: str) -> float:
        groups = self.config.optim.groups
        matching = [
            group for group in groups if any(re.search(pattern, parameter) for pattern in group.patterns)
        ]
        if len(matching) > 1:
            raise UserError(
                f"{parameter} is in two of optim.groups: {matching[0].patterns} and {matching[1].patterns}."
            )
        return matching[0].lr_multiple if matching else 1.0

    # Results

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        import torch

        from runyard.recipes.vilbert.model import measure

        inputs = dict(self.batch(draw, model).inputs)
        labels = torch.from_numpy(inputs.pop("labels"))
        logits = _logits(model, inputs)
        values = {name: column.tolist() for name, column in measure(logits, labels).items()}
        rows = []
        for at, (question, best) in enumerate(zip(self.drawn(draw), logits.argmax(1).tolist(), strict=True)):
            answer = self.design.answers.spellings[best]
            row = {"split": draw.stream, "id": question.id, "answer": answer}
            if question.answers:
                row |= {name: column[at] for name, column in values.items()}
                row |= {"accuracy": scoring.accuracy(answer, question.answers), "type": question.answer_type}
            rows.append(row)
        return rows

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        if (path := self.config.eval.results) and (rows[0]["split"] == "test" or not self.size("test")):
            metrics.write_results(rows, Path(path))
        return metrics.summarize(rows)

    def previews(self, model: nn.Module) -> Mapping[str, str | bytes]:
        everything = self.samples["valid"]
        lines = []
        for question in everything[:: math.ceil(len(everything) / _PREVIEWS)]:
            best = self._answer(model, question.text, self.gallery[question.image])[0]
            guess = f"{best['answer']} ({best['probability']:.0%}); expected: {question.commonest}"
            lines.append(f"{question.image.place.name}  {question.text}  {guess}\n")
        return {"answers": "".join(lines)}

    def sample(self, model: nn.Module, options: QuestionOptions) -> Sequence[Any]:
        regions = open_extractor(self.config.data, "auto")(Stored(options.image))
        self._check_width(regions)
        return self._answer(model, options.prompt, regions)[: options.count]

    def write_output(self, run: Run) -> None:
        from runyard.recipes.vilbert.output import write_output

        write_output(run, self.steps_per_epoch())

    def _answers(self, training: list[Question]) -> Answers:
        """Fine-tuning adds the new data's answers. A run that goes on keeps those that it has."""
        if self.source is None:
            return choose_answers(self.config.data, training)
        if not training or self.source.continued or self.config.train.steps == 0:
            return self.design.answers
        return Answers(
            [*self.design.answers.spellings, *choose_answers(self.config.data, training).spellings]
        )

    def _inputs(self, texts: list[str], pictures: list[Regions]) -> dict[str, Any]:
        ids = list(map(self.design.text.ids, texts))
        lengths = np.array(list(map(len, ids)))
        has_token = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(has_token.shape, np.int64)
        tokens[has_token] = list(itertools.chain.from_iterable(ids))
        regions, has_region = padded(pictures)
        return {
            "tokens": tokens,
            "has_token": has_token,
            "regions": regions,
            "has_region": has_region,
        }

    def _answer(self, model: nn.Module, text: str, regions: Regions) -> list[Row]:
        """Every answer, the likeliest first. Each probability stands alone, so they need not add up to 1."""
        logits, columns = _logits(model, self._inputs([text], [regions]))[0].sort(
            descending=True, stable=True
        )
        return [
            {"answer": self.design.answers.spellings[column], "probability": round(probability, 6)}
            for column, probability in zip(columns.tolist(), logits.sigmoid().tolist(), strict=True)
        ]

    def _new_model(self) -> Vilbert:
        from runyard.recipes.vilbert.model import Vilbert

        design, data = self.design, self.config.data
        return Vilbert(
            design.text.shape,
            design.sizes,
            self.config.model,
            feature_width=design.feature_width,
            patch_size=data.patch_size if data.regions == "patches" and not data.features else None,
            answers=len(design.answers),
        )

    def _check_width(self, regions: Regions) -> None:
        if (width := regions.shape[1] - BOX) != self.design.feature_width:
            raise UserError(
                f"these regions have {width} features, but the model takes {self.design.feature_width}."
            )

    def _check_rates(self) -> None:
        optim = self.config.optim
        if 0 < (steps := total_steps(self)) < optim.warmup_steps:
            notice(
                f"warning: the run ends at step {steps:,}, within optim.warmup_steps={optim.warmup_steps}."
            )
        if optim.groups:
            import torch

            with torch.device("meta"):
                names = [name for name, _ in self._new_model().named_parameters()]
            for name in names:
                self.lr_multiple(name)
            if self.source is not None and self.source.continued:  # it goes on with the rates that it had
                return
            for pattern in (pattern for group in optim.groups for pattern in group.patterns):
                if not any(re.search(pattern, name) for name in names):
                    raise UserError(
                        f"the pattern '{pattern}' in optim.groups matches no parameter, so its rate would "
                        f"not apply. Names look like {names[len(names) // 2]}."
                    )


def _logits(model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
    import torch

    device = next(model.parameters()).device
    tensors = {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}
    return cast("Vilbert", model).logits(**tensors).cpu()
