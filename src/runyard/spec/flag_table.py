"""How a recipe reads the flags and settings of the program that it stands in for. Loads without torch."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.base.places import absolute
from runyard.spec.flag_words import flag_name, split_flags, truth
from runyard.spec.job import Mount, Tracker
from runyard.spec.values import Spelled, Tree, as_text, flatten, parse_scalar, plain


@dataclass(frozen=True)
class Original:
    """What a file or a command line says about one job of the original program."""

    program: str | None = None
    flags: Sequence[str] = ()  # the arguments of the training command
    settings: Tree = field(default_factory=dict)  # a named config, or a sweep's values that no flag carries
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, Mount] = field(default_factory=dict)
    directory: Path = field(default_factory=Path.cwd)  # where the command would start
    devices: int = 1  # data-parallel ones, over all nodes
    recipe_keys: Collection[str] = ()  # the recipe's own dotted keys, which pass as they are
    typed: Tree = field(default_factory=dict)  # the recipe's own keys that the command line sets on top
    fetch: Callable[[str], str | None] = lambda url: None  # the text at a URL; None in a plan

    def local(self, path: str) -> str:
        """Where to open a file that the original names. Paths in the config need no such help."""
        return through_mounts(absolute(path, self.directory), self.mounts)


@dataclass
class Translation:
    config: Tree = field(default_factory=dict)  # by dotted key
    sources: dict[str, str] = field(default_factory=dict)  # the flag behind a key, for error messages
    notes: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # `plan` lists these, and `run` refuses
    needs: list[str] = field(default_factory=list)
    track: list[Tracker] = field(default_factory=list)  # added to the job's own
    env: dict[str, str] = field(default_factory=dict)  # where the job does not set the variable
    devices: int = 1  # how many the original spread its batch over
    command: list[str] | None = None  # runs in place of the recipe, for flags that ask for no training

    def set_batch(self, per_device: int, *, devices: int | None = None, accumulation: int = 1) -> None:
        """Keep the original's global batch, with no more samples in a forward pass than a device had."""
        self.devices = self.devices if devices is None else devices
        if not all(type(number) is int and number > 0 for number in (per_device, self.devices, accumulation)):
            factors = f"{per_device} per device x {self.devices} devices x {accumulation} accumulation steps"
            raise UserError(f"the batch is {factors}, but each factor must be a whole number from 1 up.")
        self.config["train.batch_size"] = per_device * self.devices * accumulation
        self.config["train.micro_batch_size"] = per_device


@dataclass(frozen=True)
class To:
    """Sets one config key, or several to the same value. `convert` may raise ValueError with the reason."""

    key: str | tuple[str, ...]
    convert: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Derived:
    """Sets nothing itself: the table's `derive` gets the value."""

    convert: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class NoEffect:
    reason: str


@dataclass(frozen=True)
class Replaced:
    """Changes the original's result, but the recipe does that part in its own way whatever the value."""

    reason: str

    def note(self, written: str) -> str:
        return f"{written} is not followed, so results can differ from the original's: {self.reason}."


@dataclass(frozen=True)
class Refused:
    reason: str
    unless: tuple[Any, ...] = ()  # the values that ask for nothing more than the recipe does


Rule = To | Derived | NoEffect | Replaced | Refused


@dataclass(frozen=True)
class FlagTable:
    """Names are written without dashes in front; `-` and `_` are the same, and nested keys are dotted."""

    rules: Mapping[str, Rule]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the original's, by flag
    config: Tree = field(default_factory=dict)  # what the original does whatever its flags say
    load: Callable[[Original, Tree], Tree] | None = (
        None  # more settings, from a file that a flag or variable names
    )
    derive: Callable[[Tree, Original, Translation], None] | None = None  # gets the converted values by flag

    def __call__(self, original: Original) -> Translation:
        """A flag wins over a setting, that over what `load` gives, and that over the default."""
        rules = {flag_name(name): rule for name, rule in self.rules.items()}
        given = dict(_named(original.settings, rules))
        for flag in split_flags(original.flags):
            if not flag.name:
                raise UserError(f"the argument '{flag.written}' belongs to no flag.")
            given |= _named({flag.name: flag.value}, rules, written=flag.written)
        if self.load is not None:
            loaded = self.load(original, {name: plain(value) for name, (_, value) in given.items()})
            given = dict(_named(loaded, rules)) | given
        translation, values = Translation(flatten(self.config), devices=original.devices), {}
        defaults = {name: pair for name, pair in _named(self.defaults, rules) if name not in given}
        for name, (written, value) in (defaults | given).items():
            if name not in rules and not ("." in name and name in original.recipe_keys):
                dashes = "--" if written.startswith("-") else ""
                hint = did_you_mean(dashes + name, [dashes + known for known in self.rules])
                raise UserError(f"the recipe does not know {written}. {hint}")
            values[name] = _follow(rules.get(name, To(name)), written, value, translation, name in given)
        if self.derive is not None:
            self.derive(values, original, translation)
        return translation


def switch(value: Any) -> bool:
    """A flag alone, or with true, false, yes, no, 1, 0 and the like."""
    if (meaning := truth(as_text(value))) is None:
        raise ValueError("it takes true or false")
    return meaning


def optional_text(value: Any) -> str | None:
    """A path or a name, where null and the empty text both mean none."""
    if isinstance(value, bool | list | dict):
        raise ValueError("it takes one name")
    return None if value in (None, "") else as_text(value)


def whole_number(value: Any) -> int:
    if type(value) is not int:
        raise ValueError("it takes a whole number")
    return value


def listed(value: Any) -> list[Any]:
    """`0 6 6 4`, `a,b` or a single value, as a list."""
    if isinstance(value, str):
        return [plain(parse_scalar(item.strip())) for item in value.split(",") if item.strip()]
    return value if isinstance(value, list) else [value]


def one_of(meanings: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Converts the original's names for something, in any case, to the recipe's."""

    def convert(value: Any) -> Any:
        known = {name.lower(): meaning for name, meaning in meanings.items()}
        if as_text(value).lower() not in known:
            raise ValueError(f"the recipe takes {', '.join(meanings)}")
        return known[as_text(value).lower()]

    return convert


def mount_over(path: str, mounts: Mapping[str, Mount]) -> str | None:
    """The innermost mount that holds `path`."""
    holding = [point for point in mounts if path == point or path.startswith(f"{point}/")]
    return max(holding, key=len, default=None)


def through_mounts(path: str, mounts: Mapping[str, Mount]) -> str:
    """The local place of a path under a mount. Any other text stays as it is."""
    if (point := mount_over(path, mounts)) is None or (source := mounts[point].source) is None:
        return path
    if path == source or path.startswith(f"{source}/"):
        return path
    return os.path.normpath(f"{source}/{mounts[point].subpath or ''}/{path.removeprefix(point)}")


def _named(
    tree: Mapping[str, Any], rules: Mapping[str, Rule], prefix: str = "", written: str = ""
) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Each setting's name in the table, its name as written, and its value. A rule may take a section."""
    for key, value in tree.items():
        if isinstance(value, dict) and flag_name(prefix + key) not in rules:
            yield from _named(value, rules, f"{prefix}{key}.")
        else:
            yield flag_name(prefix + key), (written or prefix + key, value)


def _follow(rule: Rule, written: str, value: Any, translation: Translation, is_given: bool) -> Any:
    if isinstance(rule, NoEffect):
        translation.notes += [f"{written} has no effect here: {rule.reason}."] if is_given else []
    elif isinstance(rule, Replaced):
        translation.notes += [rule.note(written)] if is_given else []
    elif isinstance(rule, Refused):
        harmless = [as_text(one).lower() for one in rule.unless]
        spellings = (as_text(plain(value)).lower(), as_text(truth(as_text(value))))
        if is_given and not (
            spellings[0] in harmless or (spellings[1] != "null" and spellings[1] in harmless)
        ):
            raise UserError(f"{written} cannot be honoured: {rule.reason}.")
    else:
        try:
            value = value if rule.convert is None else rule.convert(_for(rule.convert, value))
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError(f"{written} cannot be {as_text(value)[:80]}: {error}.") from None
        if isinstance(rule, To):
            keys = [rule.key] if isinstance(rule.key, str) else rule.key
            translation.config |= dict.fromkeys(keys, value)
            translation.sources |= dict.fromkeys(keys, written)
    return plain(value)


def _for(convert: Callable[[Any], Any], value: Any) -> Any:
    """Conversions to text get it as it was written, such as `1e3`; any other gets the value."""
    wants_text = convert is str or (convert is optional_text and plain(value) is not None)
    return value.text if wants_text and isinstance(value, Spelled) else plain(value)
