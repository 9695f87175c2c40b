import shutil
import sys
from pathlib import Path

import pytest
from train.training import contents, ending, stored

from runyard.base.errors import UserError
from runyard.recipes import recipe_class

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_recipe"


@pytest.mark.slow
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
    runyard.write("few.txt", "italian finestra\ngerman schmetterling\n")  # its own list of languages differs
    assert runyard.json("eval", 1, "data.valid=few.txt")["valid/accuracy"] == 1


@pytest.mark.slow
def test_a_secret_setting_reaches_the_recipe_but_no_file(runyard):
    shutil.copytree(EXAMPLE, runyard.project, dirs_exist_ok=True)
    runyard.write(
        "guarded.py",
        """
        import languages
        from runyard.base.errors import UserError

        class Config(languages.Config):
            api_key: str = ""

        class Guarded(languages.Languages):
            Config = Config

            def build_model(self):
                raise UserError(f"{self.config.api_key} ends in {self.config.api_key[-3:]}")
        """,
    )
    runyard(
        "run", "--recipe", "guarded:Guarded", "data.train=words.txt", "api_key=made-up-0123456789", code=None
    )
    assert "ends in 789" in stored(runyard, 1).latest().outcome().reason
    assert not [name for name, content in contents(runyard.home).items() if b"made-up-0123456789" in content]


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


@pytest.mark.slow
def test_a_set_of_texts_has_one_order_in_training_and_in_eval(runyard):
    shutil.copytree(EXAMPLE, runyard.project, dirs_exist_ok=True)
    runyard.write(
        "unordered.py",
        """
        import languages

        class Unordered(languages.Languages):
            def read(self, files):
                return [text.split() for text in {" ".join(pair) for pair in super().read(files)}]
        """,
    )
    runyard("run", "--recipe", "unordered:Unordered", "data.train=words.txt", "train.steps=1")
    assert runyard.json("eval", 1)["valid/loss"] == pytest.approx(
        ending(stored(runyard, 1))[1][-1]["valid/loss"]
    )
