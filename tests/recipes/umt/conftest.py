import pytest
from recipes.umt.toy import tiny_config, write_corpus
from train.training import InProcess

from runyard.recipes.umt.recipe import UMTRecipe


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path)


@pytest.fixture
def new_run(corpus):
    """Makes runs of a tiny model that train in this process."""
    return lambda changes=None: InProcess(corpus / "runs", UMTRecipe, tiny_config(changes))
