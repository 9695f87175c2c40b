"""`KEY=VALUE` and `--sweep KEY=A,B` on the command line."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.base.places import absolute
from runyard.plan import hydra
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.job_file import JobFile, written
from runyard.spec.values import Spelled, as_text, assign, flatten, has_key, parse_scalar, plain
from runyard.spec.yaml_tree import parse_flow

_ITEM_END = re.compile(r"""\[|\]|\{|\}|,|(?<![^,\[{ ])(?:"[^"]*"|'[^']*')""")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any


def parse_value(text: str) -> Any:
    """A number, boolean, null, `[list]`, `{mapping}` or text. Quotes keep `"3e-4"` from being a number."""
    if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'":
        return text if isinstance(parse_value(text[1:-1]), str) else text[1:-1]
    flow = parse_flow(text)
    is_placeholder = isinstance(flow, dict) and flow and all(value is None for value in flow.values())
    return parse_scalar(text) if flow is None or is_placeholder else Spelled(flow, text)


def parse_overrides(words: Sequence[str]) -> list[Override]:
    return [Override(key, parse_value(text)) for key, text in map(_split, words)]


def parse_sweep(word: str) -> Override:
    """`KEY=A,B`, `KEY={low: 1e-5, high: 1e-2, log: true}`, or `KEY=range(0,3)` as Hydra has it."""
    key, text = _split(word)
    by_function = hydra.swept_by_function(key, text, lambda listed: parse_sweep(f"{key}={listed}").value)
    if by_function is not None:
        return Override(key, by_function)
    items = _items(text)
    if "" in items:
        raise UserError(f"--sweep {key}: a value is empty; write {key}=A,B.")
    if len(items) == 1 and (flow := parse_flow(text)) is not None:
        return Override(key, flow)
    quoted = re.compile(r"""(["'])(.*,.*|)\1""", re.DOTALL)
    return Override(
        key, [found[2] if (found := quoted.fullmatch(item)) else parse_value(item) for item in items]
    )


def _items(text: str) -> list[str]:
    items, start, depth = [], 0, 0
    for match in _ITEM_END.finditer(text):
        depth += (match[0] in "[{") - (match[0] in "]}")
        if match[0] == "," and depth <= 0:
            items.append(text[start : match.start()])
            start = match.end()
    items.append(text[start:])
    return items


def _is_swept(value: Any) -> bool:
    """As Hydra would read it."""
    if not isinstance(value, str):
        return False
    return len(_items(value)) > 1 or hydra.swept_by_function("KEY", value, str) is not None


def _is_hydra_sweep(override: Override, draft: Draft) -> bool:
    might_be = isinstance(override.value, str) and ("," in override.value or "(" in override.value)
    return might_be and hydra.is_hydra_job(draft) and _is_swept(override.value)


def _with_multirun_as_sweep(draft: Draft) -> Draft:
    single = hydra.without_multirun(draft) if draft.dialect == COMMAND_LINE else None
    for key, value in flatten(single.data["config"]).items() if single else ():
        if single is not None and _is_swept(value):
            data = _with_parameter(single, key, parse_sweep(f"{key}={value}").value)
            single = dataclasses.replace(single, data=data)
    return single or draft


def apply_job_overrides(draft: Draft, overrides: Sequence[Override]) -> tuple[Draft, list[Override]]:
    """Set the job keys, such as `resources.gpus`. Returns the other overrides, which are the config's."""
    draft = _with_multirun_as_sweep(draft)
    for override in overrides:
        job_key = job_key_of(override.key, draft)
        if job_key is None and _is_hydra_sweep(override, draft):
            word = f"{override.key}={override.value}"
            raise UserError(f"Hydra would read {word} as a sweep. For a run of each value: --sweep '{word}'")
        if job_key is None or job_key.startswith("sweep.parameters."):
            typed = override.key if job_key is None else job_key.split(".", 2)[2]
            if not isinstance(plain(override.value), dict):
                draft = hydra.with_group(draft, config_key(typed, draft))
            draft = hydra.with_key(draft, typed, config_key(typed, draft))
    data, places, remaining = draft.data, dict(draft.places), []
    for override in overrides:
        key = job_key_of(override.key, draft)
        if key is None:
            remaining.append(Override(config_key(override.key, draft), override.value))
            continue
        head, _, rest = key.partition(".")
        value = override.value
        if head == "directory" or (head == "mounts" and rest):
            value = absolute(as_text(value), Path.cwd())
        elif head == "env":
            start = absolute(as_text(data.get("directory") or os.curdir), draft.directory)
            value = from_here(value, Path.cwd(), start)
        if rest and head in ("env", "mounts"):  # names and paths may hold dots
            data = {**data, head: {**written(dataclasses.replace(draft, data=data), head), rest: value}}
        elif key.startswith("sweep.parameters."):
            data = _with_parameter(dataclasses.replace(draft, data=data), key.split(".", 2)[2], value)
        else:
            is_collection = isinstance(value, Spelled) and isinstance(value.value, dict | list)
            data = assign(
                data, key, value.value if is_collection and head not in ("name", "description") else value
            )
        places = {known: place for known, place in places.items() if not known.startswith(f"{key}.")}
        places[key] = COMMAND_LINE
    return dataclasses.replace(draft, data=data, places=places), remaining


def config_key(key: str, draft: Draft) -> str:
    """The config's own spelling of a key: `batch_size` finds the key of the flag `--batch-size`."""
    config = written(draft, "config")
    if not isinstance(config, dict) or has_key(config, key):
        return key
    key = key.removeprefix("config.").lstrip("+-")
    spellings = {known.replace("-", "_"): known for known in flatten(config)}
    return key if has_key(config, key) else spellings.get(key.replace("-", "_"), key)


def from_here(value: Any, typed_in: Path, directory: str) -> Any:
    """A path that was typed in one folder, rewritten for a command that starts in another."""
    if isinstance(value, str) and directory != str(typed_in):
        looks_like_path = (
            os.sep in value or bool(os.path.splitext(value)[1]) or not os.path.exists(Path(directory, value))
        )
        if looks_like_path and os.path.exists(typed_in / value):
            return absolute(value, typed_in)
    return value


def _split(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals or not key or "" in key.split(".")[:2]:
        raise UserError(f"'{key}' is not KEY=VALUE. To run a command, put `--` before it.")
    return key, text


def job_key_of(key: str, draft: Draft) -> str | None:
    """A config key wins over the job key of the same name, which `job.` in front then reaches."""
    config = written(draft, "config")
    if any(
        isinstance(keys, dict) and has_key(keys, key) for keys in (config, written(draft, "sweep.parameters"))
    ):
        return None
    key = key.removeprefix("job.")
    head = key.partition(".")[0]
    return key if head in JobFile.model_fields and head != "config" else None


def _with_parameter(draft: Draft, key: str, values: Any) -> dict[str, Any]:
    parameters = written(draft, "sweep.parameters")
    if not isinstance(parameters, dict):
        return draft.data  # validation names the mistake
    key = config_key(key, draft)
    values = values.value if isinstance(values, Spelled) and isinstance(values.value, dict | list) else values
    if "." in key and key not in parameters and has_key(parameters, key):
        return assign(draft.data, f"sweep.parameters.{key}", values)
    return assign(draft.data, "sweep.parameters", {**parameters, key: values})
