"""Graphcore's named configs: settings for a program that the file does not name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.dialects.section import Reading, Section, holds_text, numeric
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.flag_words import flag_name, split_flags, truth
from runyard.spec.values import Tree, as_text, assign, flatten, has_key, plain, spelled
from runyard.spec.yaml_tree import LinedDict, places_of

MICRO_BATCH = ("micro_batch_size", "batch_size")
ACCUMULATION = ("gradient_accumulation", "gradient_accumulation_count", "gradient_accumulation_steps")
REPLICAS = ("replication_factor", "replicas", "num_replicas", "data_parallel", "num_localreplica")
_BATCH_KEYS = (*MICRO_BATCH, *ACCUMULATION, *REPLICAS, "global_batch_size")
_NOT_TRAINING = re.compile(r"(?:^|\.)(?:val|eval|test|infer)[^.]*\.", re.IGNORECASE)


@dataclass(frozen=True)
class Batch:
    micro: int
    accumulation: int
    replicas: int
    asked: int | None = None  # the config's own `global_batch_size`

    @property
    def size(self) -> int:
        return self.micro * self.accumulation * self.replicas

    def __str__(self) -> str:
        factors = f"micro-batch {self.micro} x accumulation {self.accumulation} x replicas {self.replicas}"
        rounded = f" (rounded from {self.asked})" if self.asked not in (None, self.size) else ""
        return f"global batch {self.size} = {factors}{rounded}"


def read(
    tree: LinedDict,
    path: Path,
    chosen: Sequence[str] = (),
    words: Sequence[str] = (),
    for_recipe: bool = False,
) -> list[Draft]:
    """`words` are a command to run for each config, or only flags. Flags override the config."""
    reading = Reading(path, "graphcore")
    top = Section(tree, reading)
    top.asked.update(tree)
    release = tree.get("release")
    is_popxl = (
        isinstance(release, dict) and release and all(isinstance(one, dict) for one in release.values())
    )
    holder = top.section("release") if is_popxl else top
    holder.asked.update(holder.tree)
    holder.no_effect(*(name for name, config in holder.tree.items() if not isinstance(config, dict)))
    configs = {name: config for name, config in holder.tree.items() if isinstance(config, LinedDict)}
    for name in chosen:
        if name not in configs:
            raise UserError(f"{path} has no config named '{name}'. {did_you_mean(name, configs)}")
    if not (names := list(dict.fromkeys(chosen)) or [name for name in configs if name != "defaults"]):
        raise UserError(f"{holder.place('defaults')}: the file holds no config but `defaults`.")
    drafts = []
    for name in names:
        places = {"": holder.place(name), **places_of(configs[name], str(path), "config.")}
        config = _with_flags(_with_numbers(configs[name], ""), words, places)
        command = None
        if words and words[0].startswith("-") and not for_recipe:
            _check_all_taken(words, config)
        elif words and not words[0].startswith("-"):
            command = [
                word if has_key(config, "config") else word.replace("{config}", name) for word in words
            ]
            places["command"] = COMMAND_LINE
        drafts.append(reading.draft({"command": command, "config": config}, name or "unnamed", places))
    return reading.finish(drafts)


def is_batch_key(key: str) -> bool:
    return _bare_name(key) in _BATCH_KEYS


def _bare_name(key: str) -> str:
    return flag_name(key.rpartition(".")[2]).lower()


def batch_of(config: Tree) -> Batch | None:
    """How many samples make one update. Device iterations only repeat updates, so they do not count."""
    settings = {
        _bare_name(key): (key, plain(value))
        for key, value in sorted(flatten(config).items(), key=lambda pair: -pair[0].count("."))
        if not _NOT_TRAINING.search(key) and plain(value) is not None
    }

    def count(*names: str) -> int | None:
        key, value = next((settings[name] for name in names if name in settings), ("", None))
        if key and not (
            isinstance(value, int | float) and value is not True and value >= 1 and not value % 1
        ):
            raise UserError(f"{key} should be a whole number from 1 up, not {as_text(value)[:80]}.")
        return value and int(value)

    if (micro := count(*MICRO_BATCH)) is None:
        return None
    replicas = count(*REPLICAS) or 1
    if (asked := count("global_batch_size")) is None:
        return Batch(micro, count(*ACCUMULATION) or 1, replicas)
    if asked % (micro * replicas) and "data_parallel" in settings:  # PopXL refuses; the others round
        raise UserError(f"global_batch_size {asked} is not a multiple of {micro} x {replicas} replicas.")
    return Batch(micro, max(1, round(asked / (micro * replicas))), replicas, asked)


def _with_numbers(value: Any, key: str) -> Any:
    """The programs give text each flag's type, so "3e-4" is a number."""
    if isinstance(value, dict):
        return {name: _with_numbers(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, key) for item in value]
    if isinstance(plain(value), bool):
        return spelled(plain(value), str(plain(value)))
    return value if holds_text(key) else numeric(value)


def _check_all_taken(words: Sequence[str], config: Tree) -> None:
    known = [flag_name(key) for key in flatten(config)]
    for flag in split_flags(words):
        if flag.name not in known:
            hint = did_you_mean(f"--{flag.name}", [f"--{name}" for name in known])
            raise UserError(f"{flag.written} is not a setting of the config. {hint}")


def _with_flags(config: Tree, words: Sequence[str], places: dict[str, str]) -> Tree:
    known = {flag_name(key): (key, plain(value)) for key, value in flatten(config).items()}
    counts = {name: (name, None) for name in _BATCH_KEYS}
    for flag in split_flags(words):
        if flag.name not in counts | known or any("{" in text for text in flag.values):
            continue
        key, before = (counts | known)[flag.name]
        value = flag.value
        if isinstance(before, bool) and flag.values:
            if len(flag.values) > 1 or (value := truth(flag.values[0])) is None:
                raise UserError(f"{flag.written} takes true or false, not '{' '.join(flag.values)}'.")
        elif isinstance(before, list) and len(flag.values) == 1:
            value = [value]
        config = assign(config, key, value)
        places[f"config.{key}"] = COMMAND_LINE
    return config
