"""What a source holds: a whole model, an adapter and the name of its base, or both. Loads without torch."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.llm.settings import RANK, Lora
from runyard.train.weights.source import ASSETS, Source

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
NOTES = "runyard.json"  # in an export: what Hugging Face's own files have no place for

_ALL_LINEAR = "all-linear"
_PASSED_ON = ("target_parameters", "rank_pattern", "alpha_pattern", "use_rslora")
_NOT_IMPLEMENTED = (
    "use_dora use_qalora lora_bias modules_to_save layers_to_transform "
    "layer_replication exclude_modules alora_invocation_tokens"
).split()


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    targets: list[str] | str
    tokens: list[int]  # whose embeddings are trained too
    others: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the settings that PEFT wrote


@dataclass(frozen=True)
class Base:
    location: str  # a folder, or NAME@COMMIT
    digest: str | None


@dataclass(frozen=True)
class Origin:
    source: Source
    adapter: Adapter | None
    base: Base | None  # None if the source has all the weights itself
    notes: dict[str, Any]

    @property
    def definition(self) -> str:
        """Where the architecture's `config.json` is."""
        return self.source.location if self.base is None or self.source.is_checkpoint else self.base.location


def origin_of(source: Source, moved_base: str | None = None) -> Origin:
    if source.is_checkpoint:
        notes = read_json(source, ASSETS)
        if "adapter" not in notes:
            raise UserError(
                f"{source.name} was not trained by the llm recipe. Export it, and name that folder."
            )
        adapter = notes["adapter"] and Adapter(**notes["adapter"])
        base = notes["base"] and Base(**notes["base"])
    elif settings := _adapter_settings(source):
        notes, adapter = read_json(source, NOTES), _adapter_of(settings, source)
        named = "@".join(filter(None, (settings.get("base_model_name_or_path"), settings.get("revision"))))
        if not (named or moved_base):
            raise UserError(f"{source.name} is an adapter that does not name its base. Add model.base=MODEL.")
        base = Base(named, notes.get("base_digest"))
    elif source.file("config.json") is None:
        raise UserError(f"{source.name} is not a run, a model or an adapter: it has no config.json.")
    else:
        notes, adapter, base = read_json(source, NOTES) if os.path.isdir(source.location) else {}, None, None
    if moved_base and base is not None:
        digest = base.digest
        if digest is None and base.location and not _is_lost(base.location):
            digest = weights_digest(source_of(base))
        base = Base(moved_base, digest)
    return Origin(source, adapter, base, notes)


def checked_base(origin: Origin) -> Base | None:
    """The model that a LoRA run from here need not store. A checkpoint is none: it may be pruned."""
    if origin.base is None:
        return None if origin.source.is_checkpoint else pinned(origin.source)
    if _is_lost(origin.base.location):
        raise UserError(
            f"{origin.source.name} is an adapter for {origin.base.location}, which is not there. "
            "Put it back, or give `run` or `fork` its new place as model.base=MODEL."
        )
    found = pinned(source_of(origin.base))
    if origin.base.digest not in (None, found.digest):
        raise UserError(
            f"{origin.source.name} is an adapter for another base: {origin.base.location} does not have the "
            "weights that it was trained on. Put those back, or give their place as model.base=MODEL."
        )
    return found


def pinned(source: Source) -> Base:
    location = source.location
    if not os.path.isdir(location):  # the Hub's files are in snapshots/COMMIT
        file = source.file("config.json") or source.file(ADAPTER_CONFIG)
        location = f"{location.partition('@')[0]}@{file.parent.name}" if file else location
    return Base(location, weights_digest(source))


def source_of(base: Base) -> Source:
    return Source(base.location, f"the base model {base.location}", is_checkpoint=False)


def weights_digest(source: Source) -> str:
    from runyard.data.digests import digest_of_files

    files = source.tensor_files(ADAPTER_WEIGHTS) if _adapter_settings(source) else source.weight_files()
    return f"sha256:{digest_of_files({str(number): file for number, file in enumerate(files)})}"


def adapter_for(settings: Lora, origin: Origin) -> Adapter:
    """A new one has no `tokens` yet."""
    if (found := origin.adapter) is None:
        rank = settings.rank or RANK
        return Adapter(rank, settings.alpha or 2 * rank, settings.targets or _ALL_LINEAR, [])
    given = {key: value for key in ("rank", "alpha", "targets") if (value := getattr(settings, key))}
    if isinstance(settings.targets, list) and set(settings.targets) == set(found.targets):
        del given["targets"]  # PEFT writes them in any order
    wanted = dataclasses.replace(found, **given)
    origin.source.check_settings(
        ((f"model.lora.{key}", getattr(wanted, key), getattr(found, key)) for key in given),
        "Set these to null to go on training that adapter, or export its run and start from the folder.",
    )
    return found


def read_json(source: Source, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    if (path := source.file(name)) is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def _adapter_settings(source: Source) -> dict[str, Any]:
    if os.path.isdir(source.location):
        return read_json(source, ADAPTER_CONFIG)
    try:
        source.file("config.json")
    except UserError as error:  # an adapter on the Hub has none
        try:
            settings = read_json(source, ADAPTER_CONFIG)
        except UserError:
            settings = {}
        if not settings:
            raise error from None
        return settings
    return {}


def _adapter_of(settings: dict[str, Any], source: Source) -> Adapter:
    unusual = [key for key in _NOT_IMPLEMENTED if settings.get(key)]
    unusual += ["bias"] * (settings.get("bias", "none") != "none")
    unusual += [f"the type {settings.get('peft_type')}"] * (settings.get("peft_type") != "LORA")
    others = {key: settings[key] for key in _PASSED_ON if settings.get(key)}
    if unusual:
        raise UserError(
            f"{source.name} is an adapter with {unusual[0]}, which is not implemented. Merge it into its "
            "base with PEFT's merge_and_unload, and start from that model."
        )
    rank, alpha = settings.get("r", 8), settings.get("lora_alpha", 8)
    tokens = settings.get("trainable_token_indices") or []
    return Adapter(
        rank,
        alpha,
        settings.get("target_modules") or [],
        next(iter(tokens.values())) if isinstance(tokens, dict) else tokens,
        others,
    )


def _is_lost(location: str) -> bool:
    return location.startswith((os.sep, ".")) and not Path(location).is_dir()
