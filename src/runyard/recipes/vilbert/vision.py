"""Regions from a pretrained network: a detector's objects, or the cells of a backbone's last map.

Each picture goes through alone, so that its regions do not depend on the others.
Q queries, C channels, H rows, W columns.
"""

import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.pictures.read import Pixels, Stored, load_image
from runyard.nn.architecture import read_config
from runyard.recipes.vilbert.config import QuestionData
from runyard.recipes.vilbert.grid import grid_boxes, squared
from runyard.recipes.vilbert.regions import Regions, join
from runyard.train.weights.files import read_tensors
from runyard.train.weights.source import Source

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_LONGEST_SIDE = 1333 / 800  # as a multiple of the shorter
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
# DETR's backbone has the names of timm, which needs torchvision. These make it transformers' own ResNet.
_TIMM_NAMES = (
    (r"model\.conv1\.", "model.embedder.embedder.convolution."),
    (r"model\.bn1\.", "model.embedder.embedder.normalization."),
    (r"model\.layer(\d)\.", lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda found: f".layer.{int(found[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda found: f".layer.{int(found[1]) - 1}.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
)


class _Network:
    def __init__(self, data: QuestionData, device: str) -> None:
        try:
            import transformers
        except ImportError:
            raise UserError(
                f"data.regions={data.regions} needs transformers: pip install 'runyard[detector]'. "
                "data.regions=patches and data.features need nothing."
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        name = data.vision_model_name
        self._data, self._source = data, Source(name, f"data.vision_model ({name})", is_checkpoint=False)
        if (path := self._source.file("config.json")) is None:
            raise UserError(f"{self._source.name} is not a model: it has no config.json.")
        self._device = "cuda" if device in ("auto", "cuda") and torch.cuda.is_available() else "cpu"
        tensors = dict(read_tensors(self._source.weight_files()))
        kind, config = self._choose(transformers, read_config(path), tensors)
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        if lacks := sorted(key for key in report["missing_keys"] if not re.search("num_batches|pooler", key)):
            raise UserError(f"{self._source.name} lacks the weights '{lacks[0]}'.")
        self._model = model.to(self._device).eval()
        scaling = self._source.file("preprocessor_config.json")
        settings = read_config(scaling) if scaling else {}
        self._mean, self._deviation = (
            torch.tensor(settings.get(key) or usual) for key, usual in _IMAGENET.items()
        )

    def _choose(
        self, transformers: Any, config: dict[str, Any], tensors: dict[str, Tensor]
    ) -> tuple[Any, Any]:
        """The class and its config. May rename `tensors`."""
        raise NotImplementedError

    def _input(self, pixels: Pixels) -> Tensor:
        scaled = (torch.from_numpy(pixels) / 255 - self._mean) / self._deviation
        return scaled.permute(2, 0, 1)[None].to(self._device)


class Grid(_Network):
    def _choose(
        self, transformers: Any, config: dict[str, Any], tensors: dict[str, Tensor]
    ) -> tuple[Any, Any]:
        if (kind := config.get("model_type")) not in ("resnet", "convnext", "vit", "dinov2"):
            raise UserError(
                f"{self._source.name} is a {kind}; a grid takes a resnet, convnext, vit or dinov2."
            )
        typed = transformers.CONFIG_MAPPING[kind].from_dict(config)
        return transformers.MODEL_MAPPING[type(typed)], typed

    @torch.inference_mode()
    def __call__(self, image: Stored) -> Regions:
        options = {"interpolate_pos_encoding": True} if self._model.config.model_type == "vit" else {}
        states = self._model(self._input(squared(image, self._data.side)), **options).last_hidden_state[0]
        cells = states.flatten(1).T if states.ndim == 3 else states[1:]  # a ViT's first token is no cell
        across = round(len(cells) ** 0.5)
        return join(grid_boxes(across, across), _standard(cells))


class Detector(_Network):
    """A region's features are its query's last state, and the mean of the backbone's third map in its box."""

    def _choose(
        self, transformers: Any, config: dict[str, Any], tensors: dict[str, Tensor]
    ) -> tuple[Any, Any]:
        if config.get("model_type") != "detr":
            raise UserError(f"{self._source.name} is not a DETR, which data.regions=detector needs.")
        if not config.get("backbone_config"):
            if (depths := _RESNET_DEPTHS.get(config.get("backbone") or "resnet50")) is None or config.get(
                "dilation"
            ):
                raise UserError(
                    f"the backbone of {self._source.name} is not a plain ResNet-50 or ResNet-101."
                )
            backbone = {"model_type": "resnet", "depths": depths, "out_indices": [1, 2, 3, 4]}
            config = {**config, "backbone": None, "use_timm_backbone": False, "backbone_config": backbone}
            for name in [name for name in tensors if ".backbone." in name]:
                tensors[_resnet_name(name)] = tensors.pop(name)
        return transformers.DetrForObjectDetection, transformers.DetrConfig.from_dict(config)

    @torch.inference_mode()
    def __call__(self, image: Stored) -> Regions:
        data, picture = self._data, load_image(image, at_least=self._data.side)
        scale = data.side * min(1 / min(picture.size), _LONGEST_SIDE / max(picture.size))
        width, height = (max(32, round(side * scale)) for side in picture.size)
        maps: list[Tensor] = []
        with self._model.model.backbone.register_forward_hook(
            lambda _, __, out: maps.extend(own for own, _ in out)
        ):
            found = self._model(
                self._input(np.array(picture.resize((width, height), Image.Resampling.BILINEAR)))
            )
        scores = found.logits[0].softmax(-1)[:, :-1].amax(-1)  # the last class is "no object"
        best = scores.argsort(descending=True, stable=True)[: data.max_regions]
        middles, sizes = found.pred_boxes[0, best].chunk(2, -1)
        boxes = torch.cat([middles - sizes / 2, middles + sizes / 2], -1)
        if kept := int((scores[best] >= data.min_score).sum()):
            best, boxes = best[:kept], boxes[:kept]
        else:
            notice(
                f"warning: the detector finds no regions in {image}, so the whole picture is its only one."
            )
            best, boxes = best[:1], boxes.new_tensor([[0, 0, 1, 1]])
        parts = (found.last_hidden_state[0, best], box_means(maps[-2:][0][0], boxes))
        return join(boxes.cpu().numpy(), np.concatenate([_standard(part) for part in parts], axis=1))


def box_means(features: Tensor, boxes: Tensor) -> Tensor:
    """(Q, C): the mean of a (C, H, W) map in each box, a cell counting by the area that the box covers."""

    def overlaps(start: Tensor, end: Tensor, cells: int) -> Tensor:
        edges = torch.linspace(0, 1, cells + 1, device=features.device)
        shares = (torch.minimum(end[:, None], edges[1:]) - torch.maximum(start[:, None], edges[:-1])).clamp(
            min=0
        )
        return F.normalize(shares, p=1)

    left, top, right, bottom = boxes.unbind(-1)
    rows, columns = overlaps(top, bottom, features.shape[1]), overlaps(left, right, features.shape[2])
    return (rows[:, :, None] * columns[:, None, :]).flatten(1) @ features.flatten(1).T


def _standard(features: Tensor) -> Any:
    """Mean 0 and deviation 1 in each region, so that any network's features are on one scale."""
    return F.layer_norm(features, features.shape[-1:]).cpu().numpy()


def _resnet_name(name: str) -> str:
    for pattern, replacement in _TIMM_NAMES:
        name = re.sub(pattern, replacement, name)
    return name
