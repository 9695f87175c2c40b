import pytest

from runyard import recipes
from runyard.base.errors import UserError
from runyard.launch.job.prepare import marked_settings, prerequisite_of
from runyard.launch.submit.submission import Submission
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.settings import FreeOnResume, NamesARun, validate
from runyard.spec.target import LOCAL, Target
from runyard.store.home import Home


def job_of(recipe, folder, **config):
    complete = validate(recipes.config_class(recipe), config).model_dump(mode="json")
    return Job(name=recipe, directory=str(folder), recipe=recipe, config=complete)


@pytest.mark.parametrize("recipe", [*recipes.BUILT_IN, "not_importable:Recipe"])
def test_every_recipe_lets_a_resume_change_what_the_manual_lists(recipe):
    train = (
        "micro_batch_size device compile deterministic data_workers previews model_dir "
        "activation_checkpointing checkpoint_every checkpoint_minutes keep_checkpoints"
    )
    assert set(marked_settings(recipe, FreeOnResume)) == {
        "parallel",
        *(f"train.{key}" for key in train.split()),
    }


def test_a_recipe_adds_its_own_settings_to_those_that_may_name_a_run():
    assert marked_settings("dalle", NamesARun) == ("train.init_from", "image_tokenizer.source")
    assert marked_settings("not_importable:Recipe", NamesARun) == ("train.init_from",)
    assert marked_settings(None, NamesARun) == ()


def test_dalle_calls_for_a_tokenizer_run_unless_it_has_a_tokenizer(tmp_path):
    data = {"train": str(tmp_path)}
    assert prerequisite_of(job_of("dalle", tmp_path, data=data)).recipe == "image_tokenizer"
    assert prerequisite_of(job_of("dalle", tmp_path, data=data, image_tokenizer={"source": "7"})) is None
    assert prerequisite_of(job_of("gpt2", tmp_path, data=data)) is None


@pytest.mark.slow
def test_a_device_that_this_machine_lacks_is_refused_only_for_a_local_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (book := tmp_path / "book.txt").write_text("Call me a cab. " * 200)
    data = {"train": str(book), "tokenizer": "bpe"}
    job = job_of("gpt2", tmp_path, data=data, model={"context": 8}, train={"device": "cuda"})

    def prepare(target):
        submission = Submission(Home(tmp_path / "home"), Secrets(), target)
        return submission.recipe_data([job], code_of=None, continuing=None)

    assert "data.train" in prepare(Target(name="slurm", backend="slurm"))[0].data
    with pytest.raises(UserError, match="cuda"):
        prepare(LOCAL)
