"""Hugging Face's real client and cache, against a hub on loopback."""

from pathlib import Path

import huggingface_hub
import pytest
from data.test_cache_repair import zero_a_block
from huggingface_hub import constants, file_download

from runyard.base.errors import UserError
from runyard.data import hub, hub_cache, seals

from support.hub import Hub

FILES = {"config.json": b"{}" * 50, "tokenizer.json": b"words " * 50, "model.safetensors": b"1234" * 50}


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Hub()
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # older clients keep a copy
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "theirs"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    new_process()
    yield server
    hub.pin_revisions({})
    server.stop()


def new_process(**options):
    hub._follow_branch.cache_clear()
    hub.pin_revisions({}, **options)


def downloaded_by_another_program(server, name):
    server.push("lab/model", FILES)
    return Path(huggingface_hub.hf_hub_download("lab/model", name))


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_zeroed_block_in_hugging_faces_own_cache_is_downloaded_again(server, tmp_path, name):
    file = downloaded_by_another_program(server, name)
    theirs = set((tmp_path / "theirs").rglob("*"))
    for _ in ("before runyard has seen it", "and after"):
        zero_a_block(file)
        assert hub.model_file("lab/model", name).read_bytes() == FILES[name]
    assert set((tmp_path / "theirs").rglob("*")) == theirs


def test_a_sound_file_is_read_once(server, monkeypatch):
    downloaded_by_another_program(server, "model.safetensors")
    hub.model_file("lab/model", "model.safetensors")
    for module in (seals, hub_cache):
        monkeypatch.setattr(module, "file_digest", lambda path: pytest.fail(f"{path} was read again"))
    hub.model_file("lab/model", "model.safetensors")
    assert server.downloads == ["model.safetensors"]


def test_a_damaged_file_is_refused_offline_each_time(server, monkeypatch):
    zero_a_block(file := downloaded_by_another_program(server, "model.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    server.main.clear()  # older clients read that flag only once
    for model in ("lab/model", "lab/model", str(file.parent)):
        with pytest.raises(UserError, match=r"model\.safetensors of lab/model is damaged .* could not be"):
            hub.model_file(model, "model.safetensors")


def test_a_file_that_arrives_damaged_is_refused(server):
    server.push("lab/model", FILES)
    server.garbles = True
    with pytest.raises(UserError, match="a new download does not have its checksum either"):
        hub.model_file("lab/model", "model.safetensors")


def test_a_cache_without_links_is_checked_from_its_first_reading(server):
    file = downloaded_by_another_program(server, "tokenizer.json")
    file.resolve().replace(file)
    hub.model_file("lab/model", "tokenizer.json")
    zero_a_block(file)
    assert hub.model_file("lab/model", "tokenizer.json").read_bytes() == FILES["tokenizer.json"]


def test_a_model_that_another_program_has_part_of_ends_up_in_one_folder(server):
    folder = downloaded_by_another_program(server, "config.json").parent
    assert {hub.model_file("lab/model", name).parent for name in FILES} == {folder}


def test_a_new_run_takes_the_newest_commit_and_offline_the_last_one_seen(server, monkeypatch):
    server.push("lab/model", FILES)
    hub.model_file("lab/model", "config.json")
    newest = server.push("lab/model", FILES | {"config.json": b"{ }"})
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        new_process(others_are_newest=True)
        assert hub.model_file("lab/model", "config.json").read_bytes() == b"{ }"
        assert hub.revisions_read() == {"lab/model": newest}


@pytest.mark.slow
def test_a_template_that_is_named_apart_from_the_weights_is_pinned_too(server, tmp_path):
    from recipes.llm.tiny_llm import CHATML, prepared, save_model, settings, write_chats

    from runyard.worker import prepare

    weights = server.push("lab/model", save_model(tmp_path / "model"))
    first = server.push("lab/chat", save_model(tmp_path / "chat", template="First." + CHATML))
    arguments = ("lab/model", write_chats(tmp_path / "chats.jsonl"), {"data.template": "lab/chat"})

    def submitted(held):
        new_process()
        request = {"recipe": "llm", "configs": [settings(*arguments)], "held": [{"revisions": held}]}
        pins = prepare.handle(request)[0]["pins"]
        hub.pin_revisions(pins.revisions)
        return pins.revisions, prepared(*arguments).template.text.partition(".")[0]

    revisions = {"lab/model": weights, "lab/chat": first}
    assert submitted({}) == (revisions, "First")
    second = server.push("lab/chat", save_model(tmp_path / "chat", template="Second." + CHATML))
    assert submitted({}) == (revisions | {"lab/chat": second}, "Second")
    assert submitted(revisions) == (revisions, "First")
