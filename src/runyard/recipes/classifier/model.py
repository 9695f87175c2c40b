"""An encoder of `transformers` with a head for these classes."""

from pathlib import Path
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from runyard.base.errors import UserError
from runyard.train.weights.source import Source


class Classifier(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, labels: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """The summed loss, or without `labels` the logits."""
        logits = self.network(**inputs).logits.float()
        return logits if labels is None else F.cross_entropy(logits, labels, reduction="sum")


def architecture(source: Source) -> Any:
    transformers.logging.disable_progress_bar()
    if (file := source.file("config.json")) is None:
        raise UserError(f"{source.name} is not a model of transformers: it has no config.json.")
    try:
        config = AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise UserError(f"{file} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"{source.name} is a {config.model_type} model, which cannot classify texts.")
    return config


def classes_in(config: Any) -> list[str]:
    """Empty unless it has been trained as a classifier."""
    is_trained = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return [config.id2label[number] for number in sorted(config.id2label)] if is_trained else []


def for_classes(config: Any, classes: list[str], padding: int) -> Any:
    config.id2label = dict(enumerate(classes))
    config.label2id = {label: number for number, label in enumerate(classes)}
    config.problem_type, config.pad_token_id = "single_label_classification", padding
    return config


def blank(config: Any) -> Classifier:
    return Classifier(AutoModelForSequenceClassification.from_config(config, dtype=torch.float32))


def pretrained(source: Source, config: Any, *, keeps_head: bool) -> Classifier:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would warn that the head is new
    try:
        network, report = AutoModelForSequenceClassification.from_pretrained(
            Path(source.weight_files()[0]).parent,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (ValueError, OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{source.name} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    unloaded = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    prefix = f"{network.base_model_prefix}."
    if lacking := [name for name in unloaded if name.startswith(prefix) and ".pooler." not in name]:
        raise UserError(f"{source.name} lacks the tensor '{min(lacking)}', or has it in another shape.")
    if not keeps_head:  # one for as many other classes would have been loaded
        body = set(network.base_model.modules())
        for layer in network.modules():
            if isinstance(layer, nn.Linear) and layer not in body:
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
    return Classifier(network)
