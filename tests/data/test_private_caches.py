import pytest

from runyard.data import token_cache
from runyard.data.token_cache import Corpus


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o600, 0o755), (0o644, 0o700), (0o644, 0o755)])
def test_tokens_in_the_cache_are_as_private_as_their_text(tmp_path, monkeypatch, file_mode, folder_mode):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    (text := tmp_path / "data/notes.txt").parent.mkdir()
    text.write_text("a patient's notes")
    text.chmod(file_mode)
    text.parent.chmod(folder_mode)
    corpus = Corpus.find("data.train", [str(text)])
    token_cache.tokenize(corpus, token_cache.fit_characters(corpus))
    entries = list((tmp_path / "cache").glob("*/*"))
    is_public = (file_mode, folder_mode) == (0o644, 0o755)
    assert [bool(entry.stat().st_mode & 0o077) for entry in entries] == [is_public] * 2
