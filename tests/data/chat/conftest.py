import json

import pytest
from data.chat.chatting import template

from runyard.data.chat.dataset import load_chat
from runyard.data.chat.settings import ChatSettings


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Reads rows as a JSON Lines file, or a file's own text."""
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def read(rows, chat=None, objective="sft", context=2048, name="rows.jsonl", **settings):
        if rows is not None:
            text = rows if isinstance(rows, str) else "".join(f"{json.dumps(row)}\n" for row in rows)
            (tmp_path / name).write_bytes(text.encode())
        return load_chat([tmp_path / name], chat or template(), ChatSettings(**settings), objective, context)

    return read
