import shutil
import sys
from pathlib import Path

import pytest
from train.training import ending, stored

from runyard.base.errors import UserError
from runyard.recipes import recipe_class

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_recipe"


def test_the_example_learns_and_resumes_exactly_from_its_recorded_code(runyard):
    shutil.copytree(EXAMPLE, runyard.project, dirs_exist_ok=True)
    every = ["train.checkpoint_every=25", "train.keep_checkpoints=20"]
    runyard("run", "job.yaml", "resources.cpus=1", *every)
    run = stored(runyard, 1)
    unbroken = ending(run)
    assert unbroken[1][-1]["valid/accuracy"] > 0.6  # a third by chance
    for checkpoint in sorted(run.path.glob("attempt-1/checkpoints/*"))[3:]:
        (checkpoint / "model.safetensors").unlink()
    (runyard.project / "languages.py").write_text("raise SystemExit('the edited code ran')")
    runyard("resume", 1)
    assert 0 < run.latest().training().start_step <= 75
    assert ending(run) == unbroken
    assert runyard.json("eval", 1)["valid/loss"] == unbroken[1][-1]["valid/loss"]


def test_the_manual_shows_the_example_as_it_is():
    assert (EXAMPLE / "languages.py").read_text() in (
        EXAMPLE.parents[1] / "docs" / "own-recipe.md"
    ).read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gtp2", "Did you mean 'gpt2'"),
        ("nowhere_at_all:Mine", "No module named 'nowhere_at_all'"),
        ("mine.py:Plain", "as Python imports it"),
        ("mine:Plane", "Did you mean 'Plain'"),
        ("mine:Plain", "not a subclass of runyard's Recipe"),
        ("broken:Mine", r"broken\.py:2: ZeroDivisionError"),
    ],
)
def test_a_recipe_that_cannot_be_loaded_is_explained(tmp_path, monkeypatch, name, message):
    (tmp_path / "mine.py").write_text("class Plain: pass\n")
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=message):
        recipe_class(name)
    sys.modules.pop("mine", None)
