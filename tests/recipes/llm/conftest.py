import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from recipes.llm.tiny_llm import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def chats(tmp_path):
    from recipes.llm.tiny_llm import write_chats

    return write_chats(tmp_path / "chats.jsonl")


@pytest.fixture
def preferences(tmp_path):
    from recipes.llm.tiny_llm import pairs, write_rows

    return write_rows(tmp_path / "pairs.jsonl", pairs())


@pytest.fixture
def new_run(tmp_path, llama, chats):
    """Makes runs that train in this process."""
    from recipes.llm.tiny_llm import LLMRecipe, settings
    from train.training import InProcess

    return lambda changes=None: InProcess(tmp_path / "runs", LLMRecipe, settings(llama, chats, changes))
