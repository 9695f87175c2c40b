"""All that decides a model's tensors and their meaning, which travels with its weights."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from tokenizers import Tokenizer

from runyard.base.errors import UserError
from runyard.data.tokenizers import FILE
from runyard.nn.architecture import BertShape
from runyard.recipes.vilbert.answers import Answers
from runyard.recipes.vilbert.config import VilbertConfig
from runyard.recipes.vilbert.extraction import method_of
from runyard.recipes.vilbert.streams import Sizes, Text, sizes_of
from runyard.train.weights.source import Source

_FREE = ("image_size", "max_regions", "min_score")  # other values give more or fewer regions of the same kind


@dataclass(frozen=True)
class Design:
    text: Text
    sizes: Sizes
    answers: Answers
    feature_width: int

    @classmethod
    def saved(cls, config: VilbertConfig, source: Source, assets: dict[str, Any]) -> Self:
        """Refuses settings that ask for another model than the saved one."""
        if "answers" not in assets or (words := source.file(FILE)) is None:
            raise UserError(
                f"{source.name} is not a run or checkpoint of the vilbert recipe. "
                "To start the text stream from a BERT, name it in model.text."
            )
        shape, sizes = BertShape(**assets["text"]), Sizes(**assets["sizes"])
        # A size that no setting gives is the saved one.
        model = config.model
        unset = {
            key: value
            for key, value in assets["sizes"].items()
            if getattr(model, key) is None and not _is_covered(config, key)
        }
        wanted = dataclasses.asdict(sizes_of(model.model_copy(update=unset), shape))
        sections = (("model", wanted, assets["sizes"]), ("data", method_of(config.data), assets["regions"]))
        source.check_settings(
            (f"{section}.{key}", value, saved.get(key))
            for section, given, saved in sections
            for key, value in given.items()
            if key not in _FREE
        )
        text = Text(shape, Tokenizer.from_file(str(words)))
        return cls(text, sizes, Answers(assets["answers"]), assets["feature_width"])

    def assets(self, config: VilbertConfig) -> dict[str, Any]:
        """What `saved` reads, besides the tokenizer."""
        return {
            "text": dataclasses.asdict(self.text.shape),
            "sizes": dataclasses.asdict(self.sizes),
            "regions": method_of(config.data),
            "feature_width": self.feature_width,
            "answers": self.answers.spellings,
        }


def _is_covered(config: VilbertConfig, key: str) -> bool:
    return any(
        f"model.{key}" in narrow and getattr(config.model, broad.removeprefix("model.")) is not None
        for broad, narrow in config.covers.items()
    )
