"""Finds secrets, keeps them out of everything that is stored or shown, and puts them back for the job."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import msgspec

from runyard.spec.notify import is_webhook, secret_name
from runyard.spec.secret_rules import is_random, tokens_in
from runyard.spec.values import Spelled, as_text, map_text, parse_scalar

HANDOVER = "RUNYARD_SECRETS"  # the variable that takes them to runyard's other processes
SHORTEST = 6  # a shorter value is too common to search other text for

MARKER = re.compile(r"<secret:([\w.-]+)>")
_ALWAYS = "secret password passwd passphrase credential credentials apikey authorization".split()
_ABOUT_A_SECRET = {"file", "path", "dir", "name", "id", "type", "len", "length", "size", "helper", "env"}
_LANGUAGE_TOKENS = (
    "pad padding eos bos unk sep cls mask start end stop special max min num per placeholder image first "
    "last next prefix suffix blank sos eot lang language initializer class instance target source"
).split()
_LOOKUP_KEYS = "cache sort lookup partition row sample example".split()  # whose values are often hashes
_ISSUERS = (
    "api access private license auth account subscription client app master service encryption signing "
    "bearer session refresh bot wandb openai anthropic comet neptune hf huggingface hub github gh gitlab git "
    "slack aws azure storage sas"
).split()
_URL_PASSWORD = r"://[^\s/:@]*:(?P<value>[^\s/@]+)@"
_LOGIN = r"""[ \t="',]+(?P<value>(?!\d+:)[\w.@-]+:(?![/\\$])[^\s"'\\]+)"""
# Where the form of a URL or a command says that a value is a credential, each with a word to look for first.
_BY_FORM = [
    ("://", re.compile(_URL_PASSWORD)),
    ("Bearer ", re.compile(r"\bBearer (?P<value>(?=[\w.~+/=-]*[\d-])[\w.~+/=-]{12,})")),
    ("Basic ", re.compile(r"""(?i:authorization)["':= ]+Basic (?P<value>[\w+/=]{8,})""")),
    ("login", re.compile(r"""login[ \t("',]+(?:--\w+[ "',]+)*(?P<value>(?:\w+[_-])?[A-Za-z0-9]{20,}\w*)""")),
    ("--", re.compile(rf"--(?:user|proxy-user|auth|basic-auth){_LOGIN}")),
    ("curl", re.compile(rf"curl\b[^\n|;]{{0,500}}?[ \"']-u{_LOGIN}")),
]
_SIGNATURE = re.compile(r"[?&](?:sig|Signature|X-(?:Amz|Goog)-Signature)=([\w%+/=-]+)")
_LONGEST_WORD = 12
_VALUE = r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"';&|,)}]+)"""
_NAMED = [
    re.compile(r"\b(?P<name>[Tt]oken|[Pp]assword|[Ss]ecret):? (?P<value>(?:[a-z]+_)?[A-Za-z0-9]{20,})\b"),
    re.compile(rf"(?<![\w.-])(?=(?P<name>[\w.-]{{1,80}})={_VALUE})"),
    re.compile(rf"(?<![\w-])(?=--?(?P<name>[\w.-]{{1,80}})[ \t]+(?!-){_VALUE})"),
    re.compile(rf"""(?=["'](?P<name>[\w.-]{{1,80}})["']\s*:\s*{_VALUE})"""),
]

T = TypeVar("T")


def marker(name: str) -> str:
    """What stands for a secret in a job. Unless runyard holds its value, the variable `name` does."""
    return f"<secret:{name}>"


def is_secret_name(name: str, value: str) -> bool:
    """True for `hub_token` and `WANDB_API_KEY`; false for `max_tokens`, `tokenizer` and `pad_token`.

    Where the name leaves doubt, as `pool_token` and `sort_key` do, the value decides.
    """
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if not words or words[-1] in _ABOUT_A_SECRET or words[-2:] == ["not", "secret"]:
        return False
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if name == "__key__" or (last == "key" and before in _LOOKUP_KEYS):
        return False
    if (
        last in _ALWAYS
        or last == "pw"
        or (last == "pwd" and before != "")
        or last.endswith("password")
        or name.lower().lstrip("-") == "token"
        or (last in ("token", "key") and before in (*_ISSUERS, "secret"))
    ):
        return True
    is_ordinary = re.fullmatch(r"[A-Za-z_]{0,15}|[\d.]*", value) is not None
    if (last.endswith("token") and before not in _LANGUAGE_TOKENS) or any(word in _ALWAYS for word in words):
        return not is_ordinary
    return (last.endswith("key") or last in ("pass", "auth")) and looks_generated(value)


def is_secret_variable(name: str) -> bool:
    return is_secret_name(name, os.environ.get(name, ""))


def looks_generated(value: str) -> bool:
    """Whether it has a long run of letters and digits that is no name, as `efficientnetb0` is."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    return any(not run.isdigit() and (is_random(run) or sum(map(str.isdigit, run)) > 4) for run in runs)


def is_plain(value: str) -> bool:
    """Whether it is a word or a number, which code and output may hold by chance."""
    is_word = re.fullmatch(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", value) is not None
    return len(value) < SHORTEST or (is_word and len(value) <= _LONGEST_WORD)


def as_a_word(value: str) -> str:
    """A pattern that finds `training` alone, and not in `training_loss` or `data/training`."""
    return rf"(?<![\w./-]){re.escape(value)}(?![\w/-])"


def credentials_in(text: str) -> Iterator[str]:
    """As in `https://me:PASSWORD@host`, `wandb login KEY` and `--user me:PASSWORD`."""
    for word, pattern in _BY_FORM:
        for match in pattern.finditer(text) if word in text else ():
            value = match["value"]
            password = "" if word == "://" else value.partition(":")[2]
            if not MARKER.search(value) and (word != "login" or looks_generated(value)):
                yield value if is_plain(password) else password  # with its user, a word can be told apart


def signatures_in(text: str) -> list[str]:
    """What a signed link ends with."""
    return _SIGNATURE.findall(text)


def can_be_secret(text: str) -> bool:
    """False for a switch, a small number, a file's path, and a reference such as `$TOKEN` or `{token}`."""
    if not isinstance(parse_scalar(text), str) and (len(text) < SHORTEST or not text.isdigit()):
        return False
    is_reference = re.fullmatch(r"\$\{?\w+\}?|\$\(.*|\{[\w.:-]+\}?|<.*>|\[\w+\]|None|Bearer|Basic", text)
    return bool(text) and not is_reference and not (text[0] in "/.~" and os.path.exists(text))


class Secrets:
    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})

    @classmethod
    def from_environment(cls) -> "Secrets":
        """Those that another runyard process handed over, and the environment's own."""
        ambient = {
            name: value
            for name, value in os.environ.items()
            if is_secret_name(name, value) and len(value) >= SHORTEST and can_be_secret(value)
        }
        for name, value in os.environ.items():
            if (
                name != HANDOVER
                and (url := re.search(_URL_PASSWORD, value))
                and len(url["value"]) >= SHORTEST
            ):
                ambient[f"{name}_PASSWORD"] = url["value"]
        return cls({**ambient, **json.loads(os.environ.get(HANDOVER, "{}"))})

    def handover(self) -> dict[str, str]:
        return {HANDOVER: json.dumps(self.values)}

    def conceal(self, value: Any, name: str = "") -> Any:
        """A tree or text with markers in place of its secrets, which this object now holds."""
        self._discover(value, name)
        return self._hide(value, name)

    def hide_known(self, text: str) -> str:
        """Like `scrub`, but a secret that is a word is hidden only beside its name."""
        return cast(str, self._hide(text, ""))

    def scrub(self, text: str) -> str:
        """`text` without any secret that is already known."""
        for name, value in self.searchable():
            if value in text:
                text = re.sub(as_a_word(value) if is_plain(value) else re.escape(value), marker(name), text)
        return text

    def distinctive(self) -> list[tuple[str, str]]:
        """Those that no text holds by chance."""
        return [(name, value) for name, value in self.searchable() if not is_plain(value)]

    def searchable(self) -> list[tuple[str, str]]:
        """Longest first, since one secret can contain another."""
        pairs = [(name, value) for name, value in self.values.items() if len(value) >= SHORTEST]
        return sorted(pairs, key=lambda pair: -len(pair[1]))

    def unresolved(self, holder: object) -> list[str]:
        """Take what the markers in `holder` name from the environment, and list those not to be had."""
        names = dict.fromkeys(MARKER.findall(msgspec.json.encode(holder).decode()))
        self.values |= {name: os.environ[name] for name in names if name in os.environ} | self.values
        return [name for name in names if name not in self.values]

    def reveal(self, holder: T) -> T:
        """A job, tree or text with its secrets back in place. Never store the result."""

        def restored(text: str) -> str:
            return MARKER.sub(lambda match: self.values.get(match[1], match[0]), text)

        if isinstance(holder, str):
            return cast(T, restored(holder))
        return msgspec.convert(map_text(msgspec.to_builtins(holder), restored), type(holder))

    def _discover(self, value: Any, name: str) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self._discover(item, name if key == "values" else key)
        elif isinstance(value, list):
            for before, item in zip([None, *value], value, strict=False):
                self._discover(item, _flag_name(before, item) or name)
            for credential in credentials_in(" ".join(item for item in value if isinstance(item, str))):
                self.add("credential", credential)
        elif value is not None:
            text = as_text(value)
            if name.rpartition(".")[2] == "notify":
                self._discover_in_notice(value)
            elif is_secret_name(name, text):
                self.add(name, text)
            elif (setting := re.fullmatch(r"[-+]*([\w.-]+)=(.*)", text, re.DOTALL)) and _is_argument(setting):
                self._discover(setting[2], setting[1])
            else:
                self._discover_in_text(text)

    def _discover_in_notice(self, entry: Any) -> None:
        """Also a command's addresses, as in `curl -d @- URL`."""
        if isinstance(entry, Spelled) and isinstance(entry.value, list):
            self._discover(entry.value, "notify")
            return
        for word in re.split(r"""[\s"']+""", text := as_text(entry)):
            if is_webhook(word) and "$" not in word:
                self.add(secret_name(word), word)
        self._discover_in_text(text)

    def _discover_in_text(self, text: str) -> None:
        for credential in [*credentials_in(text), *signatures_in(text)]:
            self.add("credential", credential)
        for pattern in _NAMED:
            for match in pattern.finditer(text):
                found = match["value"][1:-1] if match["value"][0] in "\"'" else match["value"]
                if is_secret_name(match["name"], found):
                    self.add(match["name"], found)
        for token in tokens_in(Secrets(dict(self.distinctive())).scrub(text)):
            self.add("credential", token)

    def add(self, name: str, value: str) -> None:
        if value in self.values.values() or not can_be_secret(value):
            return
        stem = name = re.sub(r"\W+", "_", name.removeprefix("job.sweep.parameters.")).strip("_").upper()
        for number in range(2, len(self.values) + 3):
            if name not in self.values:
                break
            name = f"{stem}_{number}"
        self.values[name] = value

    def _hide(self, value: Any, name: str) -> Any:
        if isinstance(value, dict | list):
            hidden: Any = value.copy()
            if isinstance(value, dict):
                hidden.update(
                    {key: self._hide(item, name if key == "values" else key) for key, item in value.items()}
                )
            else:
                befores = [None, *value]
                hidden[:] = [
                    self._hide(item, _flag_name(befores[at], item) or name) for at, item in enumerate(value)
                ]
            return hidden
        text = as_text(value)
        scrubbed = text
        for known, secret in self.distinctive():
            scrubbed = scrubbed.replace(secret, marker(known))
        for known, secret in self.values.items():
            if is_plain(secret) and secret in text:  # hidden only where its name stands beside it
                word = re.escape(secret)
                beside = rf"((?<![\w.])([\w.-]+)(?:=|[\"']?:[ \t]*|[ \t]+)[\"']?){word}(?![^\s\"';&|,)}}])"
                scrubbed = marker(known) if text == secret and is_secret_name(name, secret) else scrubbed
                scrubbed = re.sub(beside, _hider(known, secret), scrubbed)
                scrubbed = re.sub(rf"(://[^\s/:@]*:){word}@", rf"\1{marker(known)}@", scrubbed)
        if scrubbed != text and isinstance(value, Spelled) and isinstance(value.value, dict | list):
            return Spelled(self._hide(value.value, name), scrubbed)
        return value if scrubbed == text else scrubbed


def _hider(known: str, secret: str) -> Callable[[re.Match[str]], str]:
    return lambda match: match[1] + marker(known) if is_secret_name(match[2], secret) else match[0]


def _is_argument(setting: re.Match[str]) -> bool:
    """Whether `a=b c` is one argument, and not a shell line that starts by setting a variable."""
    return setting[0][0] in "-+" or not re.search(r"\s", setting[2])


def _flag_name(before: Any, item: Any) -> str | None:
    """The flag that `item` is the value of, in a list of arguments."""
    is_flag = isinstance(before, str) and re.fullmatch(r"--?[\w.-]+", before)
    return before if is_flag and not (isinstance(item, str) and item.startswith("--")) else None
