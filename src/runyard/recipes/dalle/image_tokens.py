"""The frozen image tokenizer: runyard's own or a VQGAN. It travels in each checkpoint."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runyard.base.errors import UserError
from runyard.data.cache import cached_folder
from runyard.data.pictures.read import Pixels
from runyard.data.pictures.sets import LAYOUT, ImageSet
from runyard.data.torch_files import load_restricted
from runyard.nn.models.image_autoencoder import ImageAutoencoder
from runyard.nn.models.vqgan import VQGAN, VQGANShape
from runyard.train.weights.files import read_tensors, write_tensors
from runyard.train.weights.masters import SkipInitialization, load_weights
from runyard.train.weights.source import ASSETS, Source

FILE = "image-tokenizer.safetensors"

# Lightning keys its callbacks' state by their classes.
_LIGHTNING_CLASSES = ("pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",)
_PIXELS_AT_ONCE = 2**18  # a VQGAN holds 128 numbers for each


class ImageTokens:
    def __init__(self, description: dict[str, Any], tensors: Mapping[str, Tensor], origin: str) -> None:
        self.description = description
        with SkipInitialization():  # which also leaves the random generator as it is
            shape = description["shape"]
            self.model = (
                VQGAN(VQGANShape(**shape)) if description["kind"] == "vqgan" else ImageAutoencoder(**shape)
            )
        load_weights(self.model.requires_grad_(False).eval(), tensors.items(), origin)

    @classmethod
    def named(cls, place: str) -> Self:
        """From a run, an export or a VQGAN's file."""
        origin = f"image_tokenizer.source ({place})"
        if Path(place).is_file():
            return cls._of_vqgan(Path(place), origin)
        if not Path(place.rpartition("@")[0] or place).is_absolute():
            raise UserError(f"{origin} is not a run, a folder or a file.")
        source = dataclasses.replace(Source.named(place), name=origin)
        saved = source.file(ASSETS) if source.is_checkpoint else None
        if saved is None or "image_tokenizer" not in (assets := json.loads(saved.read_bytes())):
            raise UserError(f"{origin} holds no image tokenizer. For a VQGAN, name its .ckpt file.")
        return cls.in_checkpoint(source, assets)

    @classmethod
    def in_checkpoint(cls, source: Source, assets: Mapping[str, Any]) -> Self:
        """Of either recipe: `dalle` keeps it beside its own weights."""
        files = [beside] if (beside := source.file(FILE)) else source.weight_files()
        return cls(assets["image_tokenizer"], dict(read_tensors(files)), source.name)

    @classmethod
    def _of_vqgan(cls, path: Path, origin: str) -> Self:
        is_safe = path.suffix == ".safetensors"
        saved = dict(read_tensors([path])) if is_safe else load_restricted(path, _LIGHTNING_CLASSES)
        try:
            tensors = {
                name: tensor
                for name, tensor in saved.get("state_dict", saved).items()
                if not name.startswith("loss.")  # the discriminator and LPIPS
            }
            shape = VQGANShape.of(tensors)
            return cls({"kind": "vqgan", "shape": dataclasses.asdict(shape)}, tensors, origin)
        except (KeyError, AttributeError, TypeError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{origin} is not a checkpoint of taming-transformers' VQModel: {reason}."
            ) from None

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        write_tensors(folder / FILE, self.model.state_dict())

    def encode(self, pixels: Pixels, device: torch.device) -> Tensor:
        """(B, G * G) on the CPU, row by row."""
        parts = torch.tensor(pixels).split(max(1, _PIXELS_AT_ONCE // pixels.shape[1] ** 2))
        return torch.cat([self.model.to(device).encode(part.to(device)).flatten(1).cpu() for part in parts])

    def decode(self, tokens: Tensor) -> Pixels:
        grid = round(tokens.shape[1] ** 0.5)
        parts = tokens.unflatten(1, (grid, grid)).split(
            max(1, _PIXELS_AT_ONCE // (grid * self.model.patch) ** 2)
        )
        return torch.cat([self.model.to(tokens.device).decode(part).cpu() for part in parts]).numpy()

    def of_all(self, images: ImageSet, size: int, device: torch.device) -> NDArray[np.unsignedinteger[Any]]:
        """(N, G * G), mapped from the cache."""
        dtype = np.dtype("<u2" if self.model.codes <= 2**16 else "<u4")

        def tokenize(draft: Path) -> None:
            with (draft / "tokens").open("wb") as file:
                for batch in images.batches(size, "Tokenizing"):
                    file.write(self.encode(batch, device).numpy().astype(dtype).data)

        # A GPU rounds otherwise, which changes a token here and there.
        key = f"{LAYOUT} tokens {size} {images.digest} {self.digest} {device.type}"
        entry = cached_folder("images", key, tokenize, images.key, images.readers)
        return np.memmap(entry / "tokens", dtype, "r").reshape(len(images), -1)
