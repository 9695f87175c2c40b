"""The model's sizes and its tokenizer: from a BERT, or made for the data. Loads without torch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from runyard.base.errors import UserError
from runyard.data.bert_tokenizer import fit_bert_tokenizer, read_bert_tokenizer
from runyard.nn.architecture import BertShape
from runyard.recipes.vilbert.config import VilbertConfig, VilbertModel
from runyard.train.weights.source import Source

BERT_BASE = BertShape(vocab_size=30522)
# The original's name. Its size is known, so another size is refused before any download.
_BASE_NAMES = {"bert-base-uncased": "google-bert/bert-base-uncased"}
_WIDTH, _IMAGE_LAYERS, _TEXT_HEAD_SIZE, _HEAD_SIZE = 1024, 6, 64, 128


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Named as the settings that give them."""

    text_layers: int
    text_width: int
    text_heads: int
    image_layers: int
    image_width: int
    image_heads: int
    image_mlp_width: int
    coattention_width: int
    coattention_heads: int
    text_coattention: list[int]
    image_coattention: list[int]
    pooled_width: int
    fusion: str


@dataclass(frozen=True)
class Text:
    shape: BertShape
    tokenizer: Tokenizer
    source: Source | None = None  # pretrained weights that are yet to be loaded

    def __post_init__(self) -> None:
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.shape.context)
        self.tokenizer.encode_special_tokens = True  # a marker that is written in a question is only text

    @functools.cached_property
    def ids(self) -> Callable[[str], list[int]]:
        """Remembered, since questions repeat, and a small model would wait for the tokenizer."""
        return functools.lru_cache(maxsize=2**16)(lambda text: self.tokenizer.encode(text).ids)


def sizes_of(model: VilbertModel, bert: BertShape) -> Sizes:
    """A narrow setting wins over one for the whole model, and that over the original's size."""
    text_layers = model.text_layers or model.layers or bert.layers
    image_layers = model.image_layers or model.layers or _IMAGE_LAYERS
    text_width = model.text_width or model.width or bert.width
    image_width = model.image_width or model.width or _WIDTH
    coattention_width = model.coattention_width or model.width or _WIDTH
    usual_heads = bert.heads if text_width == bert.width else max(1, text_width // _TEXT_HEAD_SIZE)
    given = [ids for ids in (model.text_coattention, model.image_coattention) if ids is not None]
    meetings = len(given[0]) if given else min(text_layers, image_layers)

    def places(chosen: list[int] | None, layers: int) -> list[int]:
        return list(range(layers))[max(0, layers - meetings) :] if chosen is None else chosen

    sizes = Sizes(
        text_layers=text_layers,
        text_width=text_width,
        text_heads=model.text_heads or model.heads or usual_heads,
        image_layers=image_layers,
        image_width=image_width,
        image_heads=model.image_heads or model.heads or max(1, image_width // _HEAD_SIZE),
        image_mlp_width=model.image_mlp_width or image_width,
        coattention_width=coattention_width,
        coattention_heads=model.coattention_heads or model.heads or max(1, coattention_width // _HEAD_SIZE),
        text_coattention=places(model.text_coattention, text_layers),
        image_coattention=places(model.image_coattention, image_layers),
        pooled_width=model.pooled_width or model.width or _WIDTH,
        fusion=model.fusion,
    )
    _check(dataclasses.asdict(sizes), model)
    return sizes


def new_streams(config: VilbertConfig, questions: Iterable[str]) -> tuple[Text, Sizes]:
    """A text stream that starts from scratch gets a tokenizer that is made from the questions."""
    bert, source = _published_text(config.model)
    sizes = sizes_of(config.model, bert)
    if source is None:
        tokenizer = fit_bert_tokenizer(questions, config.data.vocab_size)
        stack = {"layers": sizes.text_layers, "width": sizes.text_width, "heads": sizes.text_heads}
        return Text(BertShape(vocab_size=tokenizer.get_vocab_size(), **stack), tokenizer), sizes
    tokenizer = read_bert_tokenizer(source.location, source.name)
    if (size := tokenizer.get_vocab_size()) > bert.vocab_size:
        raise UserError(
            f"the tokenizer of {source.name} has {size:,} tokens, but the model has embeddings for "
            f"{bert.vocab_size:,}."
        )
    return Text(dataclasses.replace(bert, layers=sizes.text_layers), tokenizer, source), sizes


def _published_text(model: VilbertModel) -> tuple[BertShape, Source | None]:
    """The BERT that `model.text` names, with the source of its weights."""
    if model.text is None:
        return BERT_BASE, None
    source = Source(
        _BASE_NAMES.get(model.text, model.text), f"model.text ({model.text})", is_checkpoint=False
    )
    bert = BERT_BASE
    if source.location not in _BASE_NAMES.values():
        if (path := source.file("config.json")) is None:
            raise UserError(f"{source.name} is not a model: it has no config.json.")
        bert = BertShape.from_hugging_face(path)
    sizes = sizes_of(model, bert)
    source.check_settings(
        [
            ("model.text_layers", sizes.text_layers, min(sizes.text_layers, bert.layers)),
            ("model.text_width", sizes.text_width, bert.width),
            ("model.text_heads", sizes.text_heads, bert.heads),
        ],
        "Use its values, or start the text stream from scratch with model.text=null.",
    )
    source.weight_files()  # fetched, or found to be missing, before any run is made
    return bert, source


def _check(sizes: dict[str, Any], model: VilbertModel) -> None:
    for part in ("text", "image", "coattention"):
        if (width := sizes[f"{part}_width"]) % (heads := sizes[f"{part}_heads"]):
            raise UserError(
                f"the {part} width, {width}, is not a multiple of its {heads} heads. "
                f"Set model.heads, or model.{part}_heads."
            )
    if len(sizes["text_coattention"]) != len(sizes["image_coattention"]):
        raise UserError("model.text_coattention and model.image_coattention must list equally many layers.")
    for stream in ("text", "image"):
        places, layers = sizes[f"{stream}_coattention"], sizes[f"{stream}_layers"]
        if any(earlier > later for earlier, later in itertools.pairwise([*places, layers])):
            raise UserError(
                f"model.{stream}_coattention={places} must be increasing, and stay within the stream's "
                f"{layers} layers."
            )
        if (frozen := getattr(model, f"frozen_{stream}_layers")) > layers:
            raise UserError(
                f"model.frozen_{stream}_layers={frozen} is more than the stream's {layers} layers."
            )
