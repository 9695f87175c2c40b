"""Two streams, over a question's tokens and a picture's regions, that read each other between their layers.

The top modules have AllenNLP's names, since a config's parameter groups are patterns over them.
B batch, T tokens, R regions, D a stream's width, A answers, N unpadded tokens or regions.
"""

import dataclasses
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runyard.nn.architecture import BertShape, BlockShape
from runyard.nn.attention import CrossAttention, Encoded
from runyard.nn.blocks import Block, FeedForward
from runyard.nn.convert import hf_bert
from runyard.nn.models.bert import BertEmbed
from runyard.nn.unpad import Unpadded
from runyard.recipes.vilbert.config import VilbertModel
from runyard.recipes.vilbert.regions import BOX
from runyard.recipes.vilbert.streams import Sizes
from runyard.train.weights.files import read_tensors
from runyard.train.weights.masters import load_weights
from runyard.train.weights.source import Source

THRESHOLD = 0.5  # for F1, AllenNLP counts an answer as given from this logit up


class PatchStem(nn.Module):
    """Two convolutions inside each patch. A linear map would have to learn an edge anew at each place."""

    width = 96

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.edges = nn.Conv2d(3, 24, 4, stride=2)
        self.corners = nn.Conv2d(24, self.width // 2, 3, stride=2)

    def forward(self, patches: Tensor) -> Tensor:
        """From (B, R, size * size * 3), with levels up to 255, to (B, R, width)."""
        pixels = (patches.reshape(-1, self.size, self.size, 3) / 64 - 2).permute(0, 3, 1, 2)
        maps = F.relu(self.corners(F.relu(self.edges(pixels)))).flatten(2)
        return torch.cat([maps.mean(2), maps.amax(2)], 1).unflatten(0, patches.shape[:2])


class ImageEmbed(nn.Module):
    def __init__(self, feature_width: int, patch_size: int | None, shape: BlockShape) -> None:
        super().__init__()
        self.stem = nn.Identity() if patch_size is None else PatchStem(patch_size)
        self.features = nn.Linear(feature_width if patch_size is None else PatchStem.width, shape.width)
        self.boxes = nn.Linear(BOX, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.norm_epsilon)
        self.dropout = nn.Dropout(shape.residual_dropout)

    def forward(self, regions: Tensor, present: Tensor) -> Tensor:
        """(B, 1 + R, D). The first is the whole picture, with the mean of the others' features."""
        regions = regions.to(self.boxes.weight.dtype)
        boxes, features = regions[..., :BOX], self.features(self.stem(regions[..., BOX:]))
        shares = (present / present.sum(1, keepdim=True)).to(features.dtype)
        features = torch.cat([shares[:, None] @ features, features], 1)
        boxes = torch.cat([boxes.new_tensor([0, 0, 1, 1]).expand(len(boxes), 1, BOX), boxes], 1)
        return self.dropout(self.norm(features + self.boxes(boxes)))


class Listener(nn.Module):
    """One stream's half of a co-attention: a BERT block whose keys and values are the other stream's."""

    def __init__(self, own: BlockShape, other: BlockShape, width: int, heads: int) -> None:
        super().__init__()
        self.attention = CrossAttention(
            own.width, heads, dropout=other.residual_dropout, encoded_width=other.width, inner_width=width
        )
        self.attention_norm = nn.LayerNorm(own.width, own.norm_epsilon)
        self.mlp = FeedForward(own)
        self.mlp_norm = nn.LayerNorm(own.width, own.norm_epsilon)
        self.dropout = nn.Dropout(own.residual_dropout)

    def forward(self, x: Tensor, unpadded: Unpadded, other: Encoded) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x, other, unpadded=unpadded)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class CoAttention(nn.Module):
    def __init__(self, text: BlockShape, image: BlockShape, width: int, heads: int) -> None:
        super().__init__()
        self.text = Listener(text, image, width, heads)
        self.image = Listener(image, text, width, heads)

    def forward(
        self, text: Tensor, image: Tensor, words: Unpadded, regions: Unpadded
    ) -> tuple[Tensor, Tensor]:
        """Both are (N, D). Each reads the other as it came in."""
        return self.text(text, words, _encoded(image, regions)), self.image(
            image, regions, _encoded(text, words)
        )


class Encoder(nn.Module):
    def __init__(self, text: BlockShape, image: BlockShape, sizes: Sizes) -> None:
        super().__init__()
        self.meetings = list(zip(sizes.text_coattention, sizes.image_coattention, strict=True))
        self.layers1 = nn.ModuleList(Block(text) for _ in range(sizes.text_layers))
        self.layers2 = nn.ModuleList(Block(image) for _ in range(sizes.image_layers))
        self.c_layer = nn.ModuleList(
            CoAttention(text, image, sizes.coattention_width, sizes.coattention_heads) for _ in self.meetings
        )

    def forward(
        self, text: Tensor, image: Tensor, words: Unpadded, regions: Unpadded
    ) -> tuple[Tensor, Tensor]:
        """From each stream's (N, D) to its first position, (B, D)."""
        text_done = image_done = 0
        for coattention, (text_at, image_at) in zip(self.c_layer, self.meetings, strict=True):
            text = _through(self.layers1[text_done:text_at], text, words)
            image = _through(self.layers2[image_done:image_at], image, regions)
            text, image = coattention(text, image, words, regions)
            text_done, image_done = text_at, image_at
        return _first(self.layers1[text_done:], text, words), _first(
            self.layers2[image_done:], image, regions
        )


class Vilbert(nn.Module):
    def __init__(
        self,
        bert: BertShape,
        sizes: Sizes,
        settings: VilbertModel,
        *,
        feature_width: int,
        patch_size: int | None,
        answers: int,
    ) -> None:
        super().__init__()

        def rate(own: float | None) -> float:
            return settings.dropout if own is None else own

        text = bert.block(settings.dropout)
        image = dataclasses.replace(
            text,
            width=sizes.image_width,
            heads=sizes.image_heads,
            mlp_width=sizes.image_mlp_width,
            residual_dropout=rate(settings.image_dropout),
            attention_dropout=rate(settings.image_attention_dropout),
        )
        self.fuse = torch.mul if sizes.fusion == "mul" else torch.add
        self.embeddings = BertEmbed(bert, settings.dropout)
        self.image_embeddings = ImageEmbed(feature_width, patch_size, image)
        self.encoder = Encoder(text, image, sizes)
        self.t_pooler = nn.Linear(text.width, sizes.pooled_width)
        self.v_pooler = nn.Linear(image.width, sizes.pooled_width)
        self.dropout = nn.Dropout(rate(settings.pooled_dropout))
        self.classifier = nn.Linear(sizes.pooled_width, answers)
        _freeze(self.embeddings, self.encoder.layers1[: settings.frozen_text_layers])
        _freeze(self.image_embeddings, self.encoder.layers2[: settings.frozen_image_layers])

    @property
    def blocks(self) -> list[nn.Module]:
        """What the trainer compiles, recomputes and shards one by one."""
        return [*self.encoder.layers1, *self.encoder.layers2, *self.encoder.c_layer]

    def forward(self, labels: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        return {name: values.sum() for name, values in measure(self.logits(**inputs), labels).items()}

    def logits(self, tokens: Tensor, has_token: Tensor, regions: Tensor, has_region: Tensor) -> Tensor:
        """(B, A), from `tokens` (B, T) and `regions` (B, R, 4 + features). The masks are False at padding."""
        words, boxes = Unpadded(has_token), Unpadded(F.pad(has_region, (1, 0), value=True))
        text = self.embeddings(words.unpad(tokens), words.positions)
        image = boxes.unpad(self.image_embeddings(regions, has_region))
        text, image = self.encoder(text, image, words, boxes)
        fused = self.fuse(F.relu(self.t_pooler(text)), F.relu(self.v_pooler(image)))
        return self.classifier(self.dropout(fused)).float()

    def load_bert(self, source: Source) -> None:
        """Its embeddings, and as many of its lowest layers as the text stream has."""
        stream = nn.ModuleDict({"embed": self.embeddings, "blocks": self.encoder.layers1})
        load_weights(stream, _lowest(source, len(self.encoder.layers1)), source.name)


def measure(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each (B,). The loss is summed over the answers: their mean would shrink it by the vocabulary's size."""
    given, right = logits.detach() >= THRESHOLD, labels > 0
    return {
        "loss": F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1),
        "vqa_score": labels.gather(1, logits.argmax(1, keepdim=True))[:, 0],
        "true_positives": (given & right).sum(1).float(),
        "false_positives": (given & ~right).sum(1).float(),
        "false_negatives": (~given & right).sum(1).float(),
    }


def _encoded(flat: Tensor, unpadded: Unpadded) -> Encoded:
    return Encoded(unpadded.pad(flat), unpadded.mask[:, 0, 0])


def _through(blocks: nn.ModuleList, x: Tensor, unpadded: Unpadded) -> Tensor:
    for block in blocks:
        x = block(x, unpadded=unpadded)
    return x


def _first(blocks: nn.ModuleList, x: Tensor, unpadded: Unpadded) -> Tensor:
    if not blocks:
        return unpadded.pad(x)[:, 0]
    return blocks[-1](_through(blocks[:-1], x, unpadded), unpadded=unpadded, first_only=True)


def _freeze(embeddings: nn.Module, blocks: nn.ModuleList) -> None:
    if blocks:
        embeddings.requires_grad_(False)
        blocks.requires_grad_(False)


def _lowest(source: Source, layers: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in hf_bert.from_hugging_face(read_tensors(source.weight_files())):
        root, number, *_ = name.split(".")
        if root != "pooler" and not (root == "blocks" and int(number) >= layers):
            yield name, tensor
