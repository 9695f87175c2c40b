"""Text to image. Torch is imported only where a model is needed."""

from __future__ import annotations

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.base.files import file_digest
from runyard.base.units import count
from runyard.data.files import find_files
from runyard.data.order import derive_seed
from runyard.data.pictures.read import load_square, png_bytes
from runyard.data.pictures.sets import ImageSet
from runyard.data.pictures.shapes import Pair
from runyard.data.pictures.shapes_checker import shows
from runyard.data.pictures.sheets import contact_sheet
from runyard.data.tokenizers import FILE
from runyard.recipes.common.picture_config import check_patch
from runyard.recipes.common.picture_splits import read_splits
from runyard.recipes.dalle.config import TOKENIZER_NEED, DalleConfig, Evaluation
from runyard.recipes.dalle.eval_prompts import pairs_in, questions
from runyard.recipes.dalle.inherit import check_inherited, fixed_settings
from runyard.recipes.dalle.options import Drawing, top_k_at
from runyard.recipes.dalle.plateau import plateau_factor
from runyard.recipes.dalle.text import CaptionTokenizer
from runyard.train.batches import Batch, Draw, Objective
from runyard.train.config import SPLITS, needed_run
from runyard.train.recipe import Recipe, Row
from runyard.train.sampling import Picture
from runyard.train.weights.source import Source

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import nn

    from runyard.recipes.dalle.image_tokens import ImageTokens
    from runyard.recipes.dalle.model import Dalle, Vocabulary
    from runyard.recipes.dalle.painter import Painter

_PREVIEWED_CAPTIONS, _PREVIEWS_OF_EACH = 8, 2


class DalleRecipe(Recipe[DalleConfig]):
    Config = DalleConfig
    Options = Drawing
    bf16_weights = True
    fixed_shapes = True
    pure_batches = True  # the first step encodes the pictures, before any fork

    text: CaptionTokenizer  # comes with the source; without one, `prepare` makes it

    def __init__(self, config: DalleConfig, source: Source | None = None) -> None:
        super().__init__(config, source)
        self.splits: dict[str, ImageSet] = {}
        self._tokens: dict[str, NDArray[Any]] = {}  # of each split's pictures
        if source is None:
            self.assets["settings"] = fixed_settings(config)
        else:
            check_inherited(config, source, self.assets)
            inner = CaptionTokenizer.read(Path(source.location, FILE)).inner
            self.text = CaptionTokenizer(inner, self.assets["text_size"])

    @functools.cached_property
    def image_tokens(self) -> ImageTokens:
        from runyard.recipes.dalle.image_tokens import ImageTokens

        if self.source is not None:
            return ImageTokens.in_checkpoint(self.source, self.assets)
        if (place := self.config.image_tokenizer.source or needed_run(TOKENIZER_NEED)) is None:
            raise UserError(
                "the run that trained the image tokenizer is gone; `runyard fork` trains another."
            )
        return ImageTokens.named(place)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        from runyard.recipes.dalle.model import Vocabulary

        tokenizer, size = self.image_tokens.model, self.config.data.image_size
        try:
            check_patch(size, tokenizer.patch)
        except ValueError as error:
            raise UserError(f"{error}.") from None
        return Vocabulary(
            self.text.size + self.config.model.text_length, tokenizer.codes, size // tokenizer.patch
        )

    # Data

    def prepare(self, splits: Sequence[str] = SPLITS) -> dict[str, str]:
        """Checks the pictures. They become tokens only in the run, on its device, once it has a tokenizer."""
        found = read_splits(self.config.data, self.splits_to_read(splits), captioned=True)
        for warning in found.warnings:
            notice(f"warning: {warning}")
        self.splits = found.splits
        fingerprints = {images.key: _fingerprint(images) for images in found.read}
        if self.source is None:
            fingerprints |= self._choose_tokenizers()
        for images in found.read:
            self._check_lengths(images)
        if "train" in splits and "train" in self.splits:
            seen = pairs_in(_captions(self.splits["train"]))
            self.assets["seen_shapes"] = seen and sorted(seen.union(self._seen_shapes()))
        return fingerprints

    def size(self, split: str) -> int:
        return len(self.splits.get(split, ()))

    def batch(self, draw: Draw, model: nn.Module) -> Batch:
        split = "train" if draw.training else draw.stream
        images, length = self.splits[split], self.config.model.text_length
        if split not in self._tokens:
            import torch

            # On a pod, a host that finds the tokens cached would not join the others on the devices.
            weight = next(model.parameters())
            device = torch.device("cpu") if weight.device.type == "xla" else weight.device
            self._tokens[split] = self.image_tokens.of_all(images, self.config.data.image_size, device)
        captions = [
            own[int(draw.generator(index).integers(len(own))) if len(own) > 1 else 0]
            for index, own in enumerate(images.captions[row] for row in draw.ids)
        ]
        text, cells = self.text.inputs(captions, length), self._tokens[split][list(draw.ids)]
        counts = {"text_loss": len(draw) * length, "image_loss": cells.size}
        return Batch({"tokens": np.hstack([text, cells])}, sum(counts.values()), counts)

    def _choose_tokenizers(self) -> dict[str, str]:
        """Returns the fingerprints of those that the settings name."""
        data, fingerprints = self.config.data, {}
        if data.tokenizer is None:
            self.text = CaptionTokenizer.fit(_captions(self.splits["train"]), data.vocab_size)
        else:
            path, *others = find_files("data.tokenizer", [data.tokenizer])
            if others:
                raise UserError(f"data.tokenizer: {data.tokenizer} holds several files; name one.")
            self.text, fingerprints["data.tokenizer"] = (
                CaptionTokenizer.read(path),
                f"sha256:{file_digest(path)}",
            )
        if self.config.image_tokenizer.source and self.vocabulary:
            fingerprints["image_tokenizer.source"] = f"sha256:{self.image_tokens.digest}"
        return fingerprints

    def _check_lengths(self, images: ImageSet) -> None:
        limit = self.config.model.text_length
        owners = [image for image, own in zip(images.images, images.captions, strict=True) for _ in own]
        lengths = [len(ids) for ids in self.text.encode(_captions(images))]
        if (longest := max(lengths)) > limit:
            problem = (
                f"{images.key} has {count(sum(length > limit for length in lengths), 'caption')} of over "
                f"{limit} tokens (model.text_length); {owners[lengths.index(longest)]} has one of {longest}."
            )
            if not self.config.data.truncate_captions:
                raise UserError(f"{problem} Raise the length, or cut them with data.truncate_captions=true.")
            notice(f"warning: {problem} They are cut.")

    def _seen_shapes(self) -> list[Pair]:
        return [(colour, kind) for colour, kind in self.assets.get("seen_shapes") or ()]

    # Model and optimization

    def build_model(self) -> nn.Module:
        from runyard.recipes.dalle.model import Dalle

        return Dalle(self.config.model, self.vocabulary)

    def save_assets(self, folder: Path) -> None:
        self.assets.update(text_size=self.text.size, image_tokenizer=self.image_tokens.description)
        super().save_assets(folder)
        (folder / FILE).write_text(self.text.inner.to_str(), encoding="utf-8")
        self.image_tokens.save(folder)

    def objectives(self, step: int) -> Sequence[Objective]:
        weight = self.config.model.image_loss_weight
        return (Objective(weights={"text_loss": 1 / (1 + weight), "image_loss": weight / (1 + weight)}),)

    def rate_factor(self, evaluations: Sequence[Row]) -> float:
        losses = [row["valid/loss"] for row in evaluations if "valid/loss" in row]
        return plateau_factor(losses, self.config.optim) if self.config.optim.plateau else 1.0

    # Results

    def evaluate(self, draw: Draw, model: nn.Module) -> list[Row]:
        rows = super().evaluate(draw, model)
        if seen := self._seen_shapes():
            asked = questions(seen, draw.stream, draw.ids, self.size(draw.stream), self.config.eval.prompts)
            captions, seeds = [str(one.prompt) for one in asked], [one.seed for one in asked]
            for one, picture in zip(asked, self._painter(model).paint(captions, seeds), strict=True):
                kind = "one_shape" if one.prompt.relation is None else "two_shape"
                names = [one.metric, one.metric.replace("prompt", kind)]
                rows.append(dict.fromkeys(names, (int(shows(picture, one.prompt)), 1)))
        return rows

    def summarize(self, rows: list[Row]) -> dict[str, float]:
        by_names = defaultdict(list)
        for row in rows:
            for name, value in row.items():
                by_names[name].append({name: value})
        means = {name: Recipe.summarize(self, by_names[name])[name] for name in sorted(by_names)}
        weights = self.objectives(0)[0].weights
        return {"loss": sum(means[name] * weight for name, weight in weights.items()), **means}

    def previews(self, model: nn.Module) -> Mapping[str, str | bytes]:
        stride = -(-self.size("valid") // _PREVIEWED_CAPTIONS)
        captions = [own[0] for own in self.splits["valid"].captions[::stride]]
        repeated = [caption for caption in captions for _ in range(_PREVIEWS_OF_EACH)]
        pictures = self._painter(model).paint(repeated, range(len(repeated)))
        groups = [
            (caption, pictures[index * _PREVIEWS_OF_EACH :][:_PREVIEWS_OF_EACH])
            for index, caption in enumerate(captions)
        ]
        return {"sheet": png_bytes(contact_sheet(groups))}

    def sample(self, model: nn.Module, options: Drawing) -> list[Picture]:
        changes = {name: getattr(options, name) for name in options.given & {"temperature", "top_p"}}
        if options.top_k is not None:
            changes["top_k"] = options.top_k or None
        if options.threshold is not None:
            changes["top_k"] = top_k_at(options.threshold, self.vocabulary.text_rows + self.vocabulary.codes)
        painter = self._painter(model, self.config.eval.model_copy(update=changes))
        prompts, limit = options.prompts(), self.config.model.text_length
        for prompt, ids in zip(prompts, self.text.encode(prompts), strict=True):
            if len(ids) > limit:
                notice(f"warning: the model reads only {limit} of the {len(ids)} tokens in {prompt[:80]!r}.")
        beginning = None
        if options.image is not None:
            pixels = load_square(options.image, self.config.data.image_size)
            beginning = self.image_tokens.encode(pixels[None], painter.device)
            beginning = beginning[:, : options.kept(beginning.shape[1])]
        captions = [prompt for prompt in prompts for _ in range(options.count)]
        seeds = [derive_seed(options.seed, index) for index in range(len(captions))]
        return list(map(Picture, captions, painter.paint(captions, seeds, beginning)))

    def _painter(self, model: nn.Module, choice: Evaluation | None = None) -> Painter:
        from runyard.recipes.dalle.painter import Painter
        from runyard.train.device.spmd import model_on_host

        config, model = self.config, model_on_host(model)
        return Painter(
            cast("Dalle", model), config.model, self.text, self.image_tokens, choice or config.eval
        )


def _captions(images: ImageSet) -> list[str]:
    return [caption for own in images.captions for caption in own]


def _fingerprint(images: ImageSet) -> str:
    return f"sha256:{hashlib.sha256(json.dumps([images.digest, images.captions]).encode()).hexdigest()}"
