import pytest
from train.training import GPT2, TINY, InProcess, changed, prose


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Makes runs that train in this process: of the tiny GPT, or of another recipe with default settings."""
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    (book := tmp_path / "book.txt").write_text(prose())

    def make(changes=None, recipe=GPT2):
        base = changed(TINY, {"data.train": str(book)}) if recipe is GPT2 else {}
        return InProcess(tmp_path / "runs", recipe, changed(base, changes or {}))

    return make
