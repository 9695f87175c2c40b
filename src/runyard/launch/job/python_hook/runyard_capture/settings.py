"""The settings that a script resolves or reports.

Hydra's references are followed, but its resolvers, such as the one for the time, stay as written.
"""

from __future__ import annotations

import os
import sys

from .calls import watch
from .inbox import rank, send

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DEEPEST = 8
_LONGEST_LIST = 100
_LONGEST_TEXT = 2000
_PARSERS = ("argparse", "runyard_capture", "transformers.hf_argparser", "trl.scripts.utils", "configargparse")
_LEFT_OUT: Any = object()


def report_settings(settings: Any) -> None:
    if rank() == 0:
        plain = _plain(settings, 0)
        if isinstance(plain, dict) and plain:
            send({"settings": plain})


def _plain(value: Any, depth: int) -> Any:
    """Made of what JSON holds. Other objects are left out: their text may be costly, or hold an address."""
    if type(value).__module__.startswith("omegaconf"):
        value = _resolved(value)
    if value is None or isinstance(value, bool):
        return value
    if hasattr(type(value), "__members__"):  # an enum
        return _plain(value.value, depth)
    if isinstance(value, (str, os.PathLike)):
        text = str(os.fspath(value))
        return text if len(text) <= _LONGEST_TEXT else _LEFT_OUT  # a cut secret would not be recognised
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else str(value)
    if isinstance(value, float):
        return float(value) if value - value == 0 else str(value)
    if depth > _DEEPEST or isinstance(value, type):
        return _LEFT_OUT
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return _plain(value.item(), depth + 1)
    if isinstance(value, (list, tuple)) and len(value) <= _LONGEST_LIST:
        items = [_plain(item, depth + 1) for item in value]
        return _LEFT_OUT if any(item is _LEFT_OUT for item in items) else items
    if hasattr(type(value), "__dataclass_fields__") or type(value).__name__.endswith("Namespace"):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        named = {str(key): _plain(item, depth + 1) for key, item in value.items()}
        return {
            key: item
            for key, item in named.items()
            if (item is not _LEFT_OUT and key[:1] != "_") or key == "_target_"
        }
    return _LEFT_OUT


def _resolved(config: Any) -> Any:
    """References are followed. Resolvers are not called, since one may draw a number or read a secret."""
    import re

    def disarmed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: disarmed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [disarmed(item) for item in value]
        is_call = isinstance(value, str) and re.search(r"\$\{[^}]*:", value)
        return re.sub(r"\\*\$\{", r"\\${", value) if is_call else value

    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config)
    try:
        return omegaconf.OmegaConf.to_container(omegaconf.OmegaConf.create(disarmed(written)), resolve=True)
    except omegaconf.errors.OmegaConfBaseException:  # a reference that the script has yet to fill
        return written


def _is_the_scripts_parser() -> bool:
    """Launchers such as torchrun parse arguments too."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PARSERS):
        frame = frame.f_back
    path = frame.f_code.co_filename
    is_installed = "-packages" + os.sep in path or path.startswith(os.path.dirname(os.__file__) + os.sep)
    return not is_installed and (frame.f_globals.get("__package__") or "").split(".")[0] != "runyard"


def _reads_last_words(parser: Any, words: Any) -> bool:
    """Whether a flag at the end of the command would reach this parser, and not a subcommand's."""
    if any(action.nargs in ("A...", "...") for action in parser._actions):
        return False
    return words is None or words == sys.argv[1:] or words == sys.argv[-len(words) :]


def _options(parser: Any) -> dict[str, Any]:
    """By setting, the long flags whose effect is certain."""
    options, opposites = {}, {}
    for action in parser._actions:
        kind, name = type(action).__name__, action.dest.replace("-", "_")
        flags = [flag for flag in action.option_strings if flag.startswith("--")]
        if not flags:
            continue
        if kind == "BooleanOptionalAction":
            options[name], opposites[name] = {"flags": flags[::2], "takes": "nothing"}, flags[1]
        elif kind == "_StoreTrueAction":
            options[name] = {"flags": flags, "takes": "nothing"}
        elif kind == "_StoreFalseAction":
            opposites[name] = flags[0]
        elif kind == "_StoreAction" and action.type is not bool:  # for which "false" is true
            options[name] = {"flags": flags, "takes": "word" if action.nargs in (None, "?") else "words"}
    return {name: {**option, "opposite": opposites.get(name)} for name, option in options.items()}


def patch_argparse(module: Any) -> None:
    def parsed(result: Any, parser: Any, args: Any = None, *_: Any, **__: Any) -> None:
        if _is_the_scripts_parser():
            report_settings(vars(result[0]))
            if rank() == 0 and _reads_last_words(parser, args):
                send({"options": _options(parser), "script": os.path.basename(sys.argv[0])})

    watch(module.ArgumentParser, "parse_known_args", after=parsed)


def patch_hydra(module: Any) -> None:
    def starting(*arguments: Any, **options: Any) -> None:
        given = (*arguments, *options.values())
        config = next(value for value in given if type(value).__name__ == "DictConfig")
        own = sys.modules["omegaconf"].OmegaConf.masked_copy(
            config, [key for key in config if key != "hydra"]
        )
        report_settings(own)

    watch(module, "run_job", starting)
