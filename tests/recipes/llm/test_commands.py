import importlib.util
import io
import math
import os
import signal

import pytest
import torch
from recipes.llm.tiny_llm import LORA, load_plain, prepared, reopened, save_model, settings
from train.training import stored, untimed, weights_of

from runyard.base.errors import UserError
from runyard.recipes.llm.config import LLMConfig
from runyard.recipes.llm.recipe import Asking
from runyard.spec.settings import validate
from runyard.store import checkpoints
from runyard.worker.chat import converse

from support import wait_until

pytestmark = pytest.mark.slow


def test_from_conversations_through_a_kill_and_preferences_to_an_export(
    runyard, llama, chats, preferences, new_run
):
    quick = ["train.epochs=null", "train.steps=40", "train.batch_size=2", "train.checkpoint_every=2"]
    quick += ["train.eval_every=null", "train.previews=false", "model.context=64", "resources.cpus=1"]
    process = runyard.start("run", "llm-lora", f"train.init_from={llama}", f"data.train={chats}", *quick)
    wait_until(lambda: list(runyard.home.glob("1/attempt-1/**/step-*/progress.json")), timeout=600)
    os.killpg(process.pid, signal.SIGKILL)
    runyard.close()
    wait_until(lambda: runyard.statuses() != ["running"])
    killed = stored(runyard, 1)
    assert checkpoints.choose(killed, "last").step < 40
    runyard("resume", "last")
    unbroken = new_run(killed.record().job.config).train()
    assert unbroken.config["model"]["lora"]["dropout"] > 0
    torch.testing.assert_close(weights_of(killed), weights_of(unbroken.run), rtol=0, atol=0)

    recipe, model = reopened(unbroken)
    [answer] = recipe.sample(model, Asking(prompt="Hello", temperature=0, length=3))
    said = runyard("chat", "last", "--temperature=0", "--length=3", input="Hello\n").stdout
    assert len(said) == len(answer) + 1 and {*said} - {*answer} <= {"\n", "\N{REPLACEMENT CHARACTER}"}

    runyard("run", "llm-dpo", "train.init_from=last", f"data.train={preferences}", "train.previews=false")
    assert untimed(stored(runyard, 2))[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-5)
    runyard("export", "last", "model/")
    assert load_plain(runyard.project / "model").config.model_type == "llama"


def test_a_chat_remembers_its_turns_as_far_as_they_fit(new_run, tmp_path, monkeypatch, capsys):
    short = save_model(tmp_path / "short", max_position_embeddings=80)
    recipe, model = reopened(new_run({"train.init_from": short, "train.steps": 1}).train())
    prompts, answers = [], recipe.answers

    def noting(model, asked, options, **watch):
        prompts.append(recipe.template.decode(asked[0]))
        return answers(model, asked, options, **watch)

    monkeypatch.setattr(recipe, "answers", noting)
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\nThree\n/new\nFour\n"))
    converse(recipe, model, Asking(system="Hm", length=1))
    words = [[word for word in ("Hm", "One", "Two", "Three", "Four") if word in prompt] for prompt in prompts]
    assert words == [["Hm", "One"], ["Hm", "One", "Two"], ["Hm", "Two", "Three"], ["Hm", "Four"]]
    assert "is forgotten" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["llama", "mistral", "mixtral"])
def test_plan_counts_the_parameters_and_follows_the_memory_settings(kind, chats, tmp_path):
    folder = save_model(tmp_path / kind, kind)

    def estimate(changes):
        return validate(LLMConfig, settings(folder, chats, changes)).estimate()

    assert estimate({}).parameters == pytest.approx(load_plain(folder).num_parameters(), rel=0.01)
    for saving in (LORA, {"train.activation_checkpointing": True}, {"model.context": 800}):
        assert estimate(saving).memory < estimate({}).memory
    assert estimate({"train.init_from": str(tmp_path / "nowhere")}) is None


def test_a_missing_library_names_the_extra(llama, chats, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "peft")
    with pytest.raises(UserError, match=r"needs peft: pip install 'runyard\[llm\]'"):
        prepared(llama, chats)
