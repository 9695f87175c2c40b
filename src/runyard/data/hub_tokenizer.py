"""Any model's tokenizer, as `transformers` loads it, from files of the revision that the run has pinned."""

from typing import Any

from runyard.base.errors import UserError
from runyard.data.hub import model_file

_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_OLDER_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "added_tokens.json",
)


def load_tokenizer(model: str, *, trust_remote_code: bool = False) -> Any:
    """`model` is a folder, `NAME` or `NAME@REVISION`."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UserError("this recipe needs transformers: pip install 'runyard[llm]'") from None
    for name in _SETTINGS:
        model_file(model, name)
    vocabulary = model_file(model, "tokenizer.json")
    older = [] if vocabulary else [model_file(model, name) for name in _OLDER_FILES]
    vocabulary = vocabulary or next(filter(None, older), None)
    if vocabulary is None:
        raise UserError(f"{model} has no tokenizer: neither tokenizer.json nor a vocabulary file.")
    try:
        return AutoTokenizer.from_pretrained(vocabulary.parent, trust_remote_code=trust_remote_code)
    except Exception as error:  # `tokenizers` raises the base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"the tokenizer of {model} cannot be loaded: {reason}") from None
