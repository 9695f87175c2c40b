"""Fields in commands, names and variables: `{key}`, `{key:format}` and `<run:output>`."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from runyard.base.errors import UserError
from runyard.spec.job import Command, Job
from runyard.spec.shell_quoting import quote_in_line, quote_in_word
from runyard.spec.values import Spelled, Tree, as_text, has_key, leaves, lookup, map_text, parse_scalar, plain

WHOLE_CONFIG = "*"
_FIELD = re.compile(
    r"(?<!\$)\{(?P<escape>\{)?(?P<key>\w[\w./-]*(?:@[\w.]+)?|\*(?=:(?:json|flags|hash)\}))"
    r"(?::(?P<format>[^{}\n]*))?\}(?(escape)\})"
)
_KEEP = ":keep}"  # `{key:keep}` is the text `{key}`, whatever the config holds
_MAX_WIDTH_DIGITS = 3


class Field(NamedTuple):
    key: str
    format: str
    written: str
    escaped: bool  # `{{key}}`, which stands for the text `{key}`


@functools.lru_cache(maxsize=4096)
def _parse(template: str) -> tuple[str | Field, ...]:
    parts: list[str | Field] = []
    end = 0
    for match in _FIELD.finditer(template):
        field = Field(match["key"], match["format"] or "", match[0], escaped=bool(match["escape"]))
        is_kept = match[0].endswith(_KEEP)
        parts += [template[end : match.start()], match[0].removesuffix(_KEEP) + "}" if is_kept else field]
        end = match.end()
    return tuple(part for part in (*parts, template[end:]) if part)


def fields_in(templates: Iterable[str]) -> list[Field]:
    """Everything that is shaped like a field, whether or not a config has its key."""
    parts = (part for template in templates for part in _parse(template))
    return [part for part in parts if isinstance(part, Field) and not part.escaped]


def escape(text: str, config: Tree) -> str:
    """A template that renders as `text`, braces and all."""

    def doubled(match: re.Match[str]) -> str:
        return f"{{{match[0]}}}" if can_fill(match["key"], config) else match[0]

    return _FIELD.sub(doubled, text)


def keep_braces(template: str, config: Tree) -> str:
    """The same template, with the fields that `config` cannot fill marked as meant to be text."""

    def kept(match: re.Match[str]) -> str:
        is_settled = match["escape"] or can_fill(match["key"], config) or match[0].endswith(_KEEP)
        return match[0] if is_settled else match[0][:-1] + _KEEP

    return _FIELD.sub(kept, template)


def can_fill(key: str, config: Tree) -> bool:
    return key == WHOLE_CONFIG or has_key(config, key)


def render_name(template: str, job: Job) -> str:
    """A name shows each value in its usual form, unless `{key:raw}` asks for it as it was written."""
    if job.spelling and ":raw}" in template:
        spelling = {field.key for field in fields_in([template]) if field.format == "raw"}
        job = job.but(spelling={key: text for key, text in job.spelling.items() if key in spelling})
        return render_text(template, job.spelled_config())
    return render_text(template, job.config)


def render_text(template: str, config: Tree) -> str:
    return _render(template, config, lambda prefix, word: word)


def render_command(command: Command, config: Tree) -> Command:
    """Each value arrives as text: one argument in a list, quoted for its place in a shell line."""
    if isinstance(command, str):
        return _render(command, config, quote_in_line)
    arguments: list[str] = []
    for template in command:
        match _parse(template):
            case [Field(escaped=False) as field] if can_fill(field.key, config):
                arguments += _filled(field, config)
            case _:
                arguments.append(_render(template, config, functools.partial(quote_in_word, arguments)))
    return arguments


def command_of(job: Job) -> Command | None:
    return None if job.command is None else render_command(job.command, job.spelled_config())


def recorded_command(job: Job) -> Command | None:
    """To show. An earlier release ran commands whose values are now refused as code."""
    try:
        return command_of(job)
    except UserError:
        return job.command and map_text(job.command, lambda word: render_text(word, job.spelled_config()))


def env_of(job: Job) -> dict[str, str]:
    config = job.spelled_config() if job.env else {}
    return {name: render_text(template, config) for name, template in job.env.items()}


def words_of(command: Command | None) -> list[str]:
    return [command] if isinstance(command, str) else list(command or [])


def _render(template: str, config: Tree, quote: Callable[[str, str], str]) -> str:
    text = ""
    for part in _parse(template):
        if isinstance(part, str):
            text += part
        elif not can_fill(part.key, config):
            text += part.written
        elif part.escaped:
            text += part.written[1:-1]
        else:
            words = _filled(part, config)
            text += " ".join(word if part.format == "raw" else quote(text, word) for word in words)
    return text


def _filled(field: Field, config: Tree) -> list[str]:
    if field.key != WHOLE_CONFIG:
        return _words(field, lookup(config, field.key))
    if field.format == "json":
        return [json.dumps(plain(config))]
    if field.format == "hash":
        return [hashlib.sha256(json.dumps(plain(config), sort_keys=True).encode()).hexdigest()[:8]]
    given = [(key, value) for key, value in leaves(config) if plain(value) is not None]
    return [
        word for key, value in given for word in (f"--{key}", *_words(field._replace(format="words"), value))
    ]


def _words(field: Field, value: Any) -> list[str]:
    if field.format in ("", "raw", "s"):
        return [as_text(value)]
    bare = plain(value)
    if field.format == "python":
        return [as_text(value) if type(bare) in (int, float) else str(bare)]
    if field.format in ("words", "each"):
        items = value.value if isinstance(value, Spelled) else value
        words = [as_text(item) for item in (items if isinstance(items, list) else [value])]
        return (
            words if field.format == "words" else [one for word in words for one in (f"--{field.key}", word)]
        )
    if field.format.partition(",")[0] == "flag":  # `{amp:flag,--no-amp}` also says what false is
        if isinstance(bare, bool):
            return [f"--{field.key}"] if bare else field.format.split(",")[1:]
        return [f"--{field.key}={as_text(value)}"]
    if isinstance(bare, str) and field.format[-1] in "deEfFgG%":
        bare = plain(parse_scalar(bare))
    try:
        if re.search(rf"\d{{{_MAX_WIDTH_DIGITS + 1}}}", field.format):
            raise ValueError("the width is too large")
        return [format(bare, field.format)]
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{field.written} cannot format the value {as_text(value)}: {error}.") from None


FIELD = re.compile(r"<run:(\w+)>")
MEANINGS = {
    "output": "the run's output folder",
    "config": "a JSON file with the config",
    "wandb_config": "the config in the form that wandb.init reads",
    "id": "the run's number",
    "name": "the run's name",
    "directory": "the folder in which the command starts",
    "gpus": "the number of GPUs on this node",
    "nodes": "the number of nodes",
    "node_rank": "this node's number, from 0",
    "leader": "the host name of node 0",
    "port": "a port on node 0 for the processes to meet at",
}


def run_field(name: str) -> str:
    assert name in MEANINGS
    return f"<run:{name}>"
