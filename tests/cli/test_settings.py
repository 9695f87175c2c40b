import json
from pathlib import Path

import jsonschema
import pytest

from runyard import recipes
from runyard.spec.job_file import JobFile
from runyard.spec.reference import job_file_schema, settings_of
from runyard.spec.values import plain
from runyard.spec.yaml_tree import load_yaml

CLASSES = {name: recipes.config_class(name) for name in recipes.BUILT_IN}


@pytest.fixture(scope="module")
def editor():
    schema = job_file_schema(CLASSES)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.slow
def test_the_page_is_what_the_classes_say(runyard):
    page = Path(__file__).parents[2] / "docs/settings.md"
    assert page.read_text() == runyard("settings", "--markdown").stdout, (
        f"runyard settings --markdown > {page}"
    )


@pytest.mark.parametrize("kind", [JobFile, *CLASSES.values()])
def test_every_setting_has_a_meaning(kind):
    assert [setting.key for setting in settings_of(kind) if not setting.meaning] == []


@pytest.mark.parametrize("example", recipes.examples().values(), ids=lambda path: path.stem)
def test_the_schema_takes_the_examples(editor, example):
    editor.validate(plain(load_yaml(example.read_text(), example.name)))


def test_the_schema_takes_every_spelling(editor):
    editor.validate(
        {"command": ["a", 1], "resources": {"memory": "4G", "time": "1h"}, "needs": "a", "resume": True}
    )
    editor.validate(
        {"recipe": "gpt2", "config": {"optim.lr": 1, "data": {"train": 7}}, "sweep": {"goal": "max"}}
    )
    editor.validate({"recipe": "own:Recipe", "jobs": [{"config": {"any": 1}, "mounts": {"/data": "here"}}]})


@pytest.mark.parametrize(
    "job",
    [
        {"comand": "true"},
        {"jobs": [{"resources": {"gpu": 1}}]},
        {"recipe": "gpt2", "config": {"optim": {"rate": 1}}},
        {"recipe": "gpt2", "config": {"optim": {"name": "lion"}}},
        {"recipe": "optimus", "config": {"train": {"steps": -1}}},
    ],
)
def test_the_schema_marks_mistakes(editor, job):
    assert not editor.is_valid(job)


@pytest.mark.slow
def test_the_command_lists_one_recipe_or_prints_the_schema(runyard):
    assert "model.latent_size = 32   (integer)\n    Dimensions" in runyard("settings", "optimus").stdout
    assert json.loads(runyard("settings", "--schema").stdout) == job_file_schema(CLASSES)
    assert "gpt2" in runyard.refuses("settings", "gtp2")
