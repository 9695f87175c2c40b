"""Typed settings, and messages for the mistakes that people make in them."""

import functools
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import pydantic

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.values import Spelled, as_text, assign, flatten, has_key, lookup, plain

Locate = Callable[[str], str]
"""Says where a dotted key was written, such as `job.yaml:7`; empty where that is unknown."""


class Settings(pydantic.BaseModel):
    """The base of every config class: frozen, and an unknown key is an error."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),
        use_attribute_docstrings=False,
    )


@dataclass(frozen=True)
class IsPath:
    """Marks a text setting that the planner makes absolute, against the place where it was written."""

    if_exists: bool = False


@dataclass(frozen=True)
class NamesARun:
    """Marks a text setting that may name a run, as `7` or `7@best`. The launcher puts in the run's folder."""


@dataclass(frozen=True)
class FreeOnResume:
    """Marks a setting, or a whole section, that a resume may change because the run stays the same run."""


def _known_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ValueError(f"'{encoding}' is not an encoding such as utf-8, cp1252 or latin-1") from None
    return encoding


Encoding = Annotated[str, pydantic.AfterValidator(_known_encoding)]
PathText = Annotated[str, IsPath()]
"""A path, glob or URL."""
PathOrName = Annotated[str, IsPath(if_exists=True)]
"""A path where one exists, else a name such as a Hugging Face model's."""

S = TypeVar("S", bound=pydantic.BaseModel)
M = TypeVar("M")


def validate(model: type[S], data: Mapping[str, Any], locate: Locate = lambda key: "") -> S:
    """Build `model` from `data`, or raise a UserError that names the key, its place and the remedy."""
    values = _as_meant(data, _scalar_fields(model), "", locate)
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        raise UserError(_explain(model, error, values, locate)) from None


def located(place: str, message: str) -> str:
    return f"{place}: {message}" if place else message


def marked_fields(model: type[pydantic.BaseModel], marker: type[M]) -> dict[str, M]:
    """The dotted keys that bear such a marker."""
    return {key: part for key, parts in _fields(model).items() for part in parts if isinstance(part, marker)}


@functools.cache
def path_fields(model: type[pydantic.BaseModel]) -> dict[str, IsPath]:
    """The dotted keys that hold paths."""
    return marked_fields(model, IsPath)


def setting_keys(model: type[pydantic.BaseModel]) -> list[str]:
    """Every dotted key of `model`, sections included."""
    return list(_fields(model))


def _as_meant(data: Mapping[str, Any], fields: dict[str, Any], prefix: str, locate: Locate) -> dict[str, Any]:
    """A plain copy, in which a number given for text is that text. Sweeps do this for every trial."""
    values = {}
    for name, value in data.items():
        field, bare = fields.get(name), value.value if isinstance(value, Spelled) else value
        if isinstance(field, dict) and isinstance(bare, dict):
            bare = _as_meant(bare, field, f"{prefix}{name}.", locate)
        elif isinstance(field, _Scalar) and isinstance(bare, (int, float)):
            if field.only_text:  # a file named 007 or 1e3
                bare = as_text(value)
            elif isinstance(bare, bool) and not field.takes_bool:  # pydantic would read it as 1
                raise UserError(located(locate(prefix + name), f"{prefix}{name} cannot be {as_text(value)}."))
        elif isinstance(bare, (dict, list)):
            bare = plain(bare)
        values[name] = bare
    return values


def _parts(annotation: Any) -> Iterator[Any]:
    """The members of a union, with the markers and list items inside them."""
    origin = typing.get_origin(annotation)
    if origin in (Annotated, typing.Union, types.UnionType, list):
        if origin is list:
            yield list
        for argument in typing.get_args(annotation):
            yield from _parts(argument)
    else:
        yield annotation


@functools.cache
def _fields(model: type[pydantic.BaseModel]) -> dict[str, list[Any]]:
    found = {}
    for name, field in model.model_fields.items():
        found[name] = parts = [*_parts(field.annotation), *field.metadata]
        for part in parts:
            if isinstance(part, type) and issubclass(part, pydantic.BaseModel):
                found.update({f"{name}.{key}": inner for key, inner in _fields(part).items()})
    return found


class _Scalar(NamedTuple):
    only_text: bool
    takes_bool: bool


@functools.cache
def _scalar_fields(model: type[pydantic.BaseModel]) -> dict[str, Any]:
    """A `_Scalar` for each number or text field, nested as the settings are."""
    found: dict[str, Any] = {}
    for key, parts in _fields(model).items():
        if str in parts or int in parts or float in parts:
            found = assign(
                found, key, _Scalar(not (int in parts or float in parts or bool in parts), bool in parts)
            )
    return found


def _explain(
    model: type[pydantic.BaseModel], error: pydantic.ValidationError, data: Mapping[str, Any], locate: Locate
) -> str:
    # A misspelt key also makes the right one look missing, so unknown keys come first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    key = _key_of(first["loc"], data, ends_in_key=first["type"] in ("missing", "extra_forbidden"))
    if first["type"] == "extra_forbidden":
        if isinstance(first["input"], dict) and first["input"]:
            key = f"{key}.{next(iter(flatten(first['input'])))}"
        return located(locate(key), f"unknown key '{key}'. {_nearest_key(key, setting_keys(model))}")
    if first["type"] == "missing":
        return located(locate(key), f"{key} is required.")
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"]).rstrip(".")
        named = reason if not key or isinstance(first["input"], dict) else f"{key}: {reason}"
        return located(locate(key), f"{named}.")
    wanted = dict.fromkeys(_wanted(problem) for problem in problems if _key_of(problem["loc"], data) == key)
    given = lookup(data, key) if has_key(data, key) else first["input"]
    shown = repr(given) if isinstance(given, str) else as_text(given)
    return located(locate(key), f"{key or 'the value'} should be {' or '.join(wanted)}, not {shown[:200]}.")


def _wanted(problem: Any) -> str:
    if problem["type"] in ("model_type", "dict_type"):
        return "a mapping"
    return problem["msg"].removeprefix("Input should be ").split(", unable to")[0].split(", got a")[0]


def _key_of(location: tuple[int | str, ...], data: Any, ends_in_key: bool = False) -> str:
    """The dotted key in pydantic's location, without the names that it adds for a union's members."""
    names = []
    for index, step in enumerate(location):
        is_item = isinstance(data, list) and isinstance(step, int) and step < len(data)
        if is_item or (isinstance(data, dict) and step in data):
            data = data[step]
        elif not (ends_in_key and index == len(location) - 1):
            continue
        names.append(str(step))
    return ".".join(names)


def _nearest_key(key: str, keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    if misplaced := [known for known in keys if known.rpartition(".")[2] == name]:
        return did_you_mean(key, misplaced) if len(misplaced) > 1 else f"Did you mean '{misplaced[0]}'?"
    siblings = [known for known in keys if known.rpartition(".")[0] == section]
    return did_you_mean(key, siblings or keys)
