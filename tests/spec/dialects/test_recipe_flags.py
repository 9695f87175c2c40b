"""`--recipe`: a table turns another program's settings into a recipe's config."""

import json
import shutil
import sys
import types
from pathlib import Path

import pytest

from runyard import recipes
from runyard.spec.flag_table import Derived, FlagTable, NoEffect, Refused, To, listed, one_of, switch

PHILLY = """
    storage:
      texts: {container_name: texts}
    code: {local_dir: $CONFIG_DIR/code}
    search:
      job_template:
        name: lm_{rate:.2f}
        sku: G4
        command:
          - pip install something
          - cd src
          - python -m torch.distributed.launch --nproc_per_node 4 train.py --learning-rate {rate}
            --per_gpu_batch 10 --train_file ../../data/a.txt --output_dir $$PT_OUTPUT_DIR --no_bias
      type: grid
      params: [{name: rate, values: [0.25, 1]}]
"""


def _load(original, given):
    path = given.get("params") or original.env.get("CONFIG")
    settings = json.loads(Path(original.local(path)).read_text()) if path else {}
    return settings | json.loads(original.env.get("OVERRIDES", "{}"))


def _derive(values, original, translation):
    per_device = values.get("batch_size", values["per_gpu_batch"])
    translation.set_batch(
        per_device, devices=values.get("cores"), accumulation=values["gradient_accumulation"]
    )


TABLE = FlagTable(
    rules={
        "learning_rate": To("optim.lr"),
        "trainer.epochs": To("train.epochs"),
        "train_file": To("data.train"),
        "optimizer": To("optim.name", one_of({"Adam": "adam", "SGD": "sgd"})),
        "no_bias": To("model.bias", lambda value: not switch(value)),
        "layers_per_ipu": To("model.layers", lambda value: sum(listed(value))),
        **dict.fromkeys(("per_gpu_batch", "batch_size", "gradient_accumulation", "cores"), Derived()),
        **dict.fromkeys(("params", "replication_factor"), Derived()),
        "output_dir": NoEffect("each run has its own folder"),
        "wandb": Refused("runyard keeps its own record", unless=(False,)),
    },
    defaults={"per_gpu_batch": 2, "gradient_accumulation": 1, "optimizer": "SGD"},
    config={"optim.schedule": "linear"},
    load=_load,
    derive=_derive,
)


@pytest.fixture
def translate(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "runyard.recipes.gpt2.flags", types.SimpleNamespace(FLAGS=TABLE))
    return lambda *arguments, **options: plan(*arguments, recipe="gpt2", **options)


def section(planned, name, key):
    return [config[name][key] for config in planned.each("config")]


def test_a_search_is_translated_trial_by_trial(translate, plan):
    planned = translate(PHILLY)
    assert (planned.each("name"), section(planned, "optim", "lr")) == (["lm_0.25", "lm_1.00"], [0.25, 1])
    job = planned.jobs[0]
    assert (job["recipe"], job["command"], job["mounts"], job["resources"]["gpus"]) == ("gpt2", None, {}, 0)
    train, optim = job["config"]["train"], job["config"]["optim"]
    assert (train["batch_size"], train["micro_batch_size"], optim["name"], optim["schedule"]) == (
        40,
        10,
        "sgd",
        "linear",
    )
    assert (job["config"]["data"]["train"], job["config"]["model"]["bias"]) == (
        f"{plan.folder}/data/a.txt",
        False,
    )
    assert "runs on 4 devices" in planned.notes and "global batch of 40" in planned.notes
    assert "--output_dir has no effect here: each run has its own folder." in planned.notes
    assert planned.missing == ""
    assert plan.native(planned).jobs == planned.jobs


def test_overrides_apply_before_or_after_the_translation(translate, plan):
    overrides = (
        "rate=0.5",
        "per_gpu_batch=3",
        "data.train=b.txt",
        "resources.gpus=1",
        "optim.schedule=cosine",
    )
    planned = translate(PHILLY, *overrides, sweeps=["train.seed=1,2"], command=["--optimizer", "adam"])
    assert section(planned, "train", "seed") == [1, 2]
    job = planned.jobs[0]
    assert [job["config"]["optim"][key] for key in ("lr", "name", "schedule")] == [0.5, "adam", "cosine"]
    assert (job["config"]["train"]["batch_size"], job["resources"]["gpus"]) == (12, 1)
    assert job["config"]["data"]["train"] == f"{plan.folder}/b.txt"


def test_a_named_config(translate, samples):
    planned = translate(samples["graphcore"], "gradient_accumulation=5", command=["--batch-size", "3"])
    assert section(planned, "train", "batch_size") == [15, 60]
    assert (section(planned, "model", "layers"), section(planned, "optim", "lr")) == ([2, 2], [3e-4, 3e-4])


def test_variables_and_mounts(translate, plan):
    (plan.folder / "c.json").write_text(
        '{"trainer": {"epochs": 2}, "train_file": "/data/a.txt", "learning_rate": 1}'
    )
    (plan.folder / "specs").mkdir()
    text = """
        tasks:
          - image: {docker: x}
            envVars: {CONFIG: "https://example.invalid/c.json", OVERRIDES: '{"learning_rate": 0.5}'}
            datasets: [{mountPath: /data, source: {beaker: a}}, {mountPath: /other, source: {beaker: b}}]
            result: {path: /output}
    """
    unmounted = translate(text, "env.CONFIG=c.json", name="specs/b.yml")
    assert "--mount /data=LOCAL" in unmounted.missing and "/other" not in unmounted.missing
    planned = translate(text, "env.CONFIG=c.json", name="specs/b.yml", mounts=["/data=specs"])
    config = planned.job["config"]
    assert (config["data"]["train"], config["train"]["epochs"]) == (f"{plan.folder}/specs/a.txt", 2)
    assert (config["optim"]["lr"], planned.job["mounts"], planned.missing) == (0.5, {}, "")


def test_a_shell_line_in_a_list(translate):
    text = """
        tasks:
          - command: [sh, -c]
            arguments: ['X=3 && python t.py --per_gpu_batch $X']
            replicas: 2
            resources: {gpuCount: 8}
    """
    planned = translate(text)
    assert (section(planned, "train", "batch_size"), planned.job["resources"]["nodes"]) == ([48], 1)


@pytest.mark.parametrize("more", ["", "program: t.py", "command: [python, t.py, '${args_json}']"])
def test_a_wandb_sweep_with_flags_and_recipe_keys(translate, more):
    parameters = "{learning_rate: {values: [1e-3, 1]}, train.seed: {value: 4}}"
    planned = translate(f"method: grid\nparameters: {parameters}\n{more}")
    assert (section(planned, "optim", "lr"), section(planned, "train", "seed")) == ([1e-3, 1], [4, 4])


def test_flags_alone(translate, plan):
    (plan.folder / "p.json").write_text('{"learning_rate": 1, "batch_size": 5}')
    flags = [
        "--params=p.json",
        "--learning_rate",
        "3e-4",
        "--cores",
        "8",
        "--wandb",
        "no",
        "--train_file",
        "007",
    ]
    config = translate(None, command=flags).job["config"]
    assert (config["optim"]["lr"], config["train"]["batch_size"]) == (3e-4, 40)
    assert config["data"]["train"] == f"{plan.folder}/007"


def test_a_shell_script(translate, plan):
    script = '#!/bin/sh\nrate=${RATE:-0.5}\nrm -r nothing\nexec python3 t.py --learning_rate $rate "$@"\n'
    planned = translate(script, "env.RATE=0.25", name="go.sh", command=["--cores", "3"])
    assert (section(planned, "optim", "lr"), section(planned, "train", "batch_size")) == ([0.25], [6])
    assert plan(script, name="go.sh", command=["-x"]).job["command"] == ["bash", "./go.sh", "-x"]


def test_the_pasted_script_gives_the_flags_of_its_original(plan, shared, monkeypatch):
    seen = []

    def table(original):
        seen.append((original.program, original.flags))
        return FlagTable({})(type(original)())

    monkeypatch.setitem(sys.modules, "runyard.recipes.gpt2.flags", types.SimpleNamespace(FLAGS=table))
    for name in ("originals/run.sh", "pasted/run.sh.txt"):
        plan(shared / "formats" / name, recipe="gpt2")
    assert seen[0] == seen[1]
    assert (seen[0][0], seen[0][1][:2], seen[0][1][-4:-2]) == (
        "main_gpt2.py",
        ["--tpu", ""],
        ["--num_cores", "128"],
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--learning_rat", "1"], "does not know --learning_rat. Did you mean '--learning_rate'?"),
        (["--wandb"], "--wandb cannot be honoured: runyard keeps its own record."),
        (["--optimizer", "lamb"], "--optimizer cannot be lamb: the recipe takes Adam, SGD."),
        (["--learning_rate", "fast"], "from --learning_rate: optim.lr should be a valid number"),
        (["--per_gpu_batch", "0"], "each factor must be a whole number from 1 up"),
        (["--cores=2", "stray"], "'stray' belongs to no flag"),
    ],
)
def test_mistakes(translate, plan, flags, cause):
    assert cause in plan.refuses(None, recipe="gpt2", command=flags)


def test_a_recipe_without_a_table_says_so(plan, samples, monkeypatch):
    monkeypatch.setitem(sys.modules, "runyard.recipes.gpt2.flags", None)
    assert "this version has no table of flags for it" in plan.refuses(samples["wandb"], recipe="gpt2")


def test_the_suggestion_says_whether_this_version_has_the_recipe(plan, monkeypatch):
    text = "a: {loss_img_weight: 7, replicas: 1}"
    monkeypatch.setitem(recipes.BUILT_IN, "dalle", "")
    assert "add --recipe dalle, which matches" in plan(text).missing
    monkeypatch.delitem(recipes.BUILT_IN, "dalle")
    assert "--recipe dalle, which this version of runyard does not have" in plan(text).missing


@pytest.mark.slow
def test_a_users_own_recipe_trains_from_a_philly_file(runyard):
    shutil.copytree(Path(__file__).parents[3] / "examples/own_recipe", runyard.project / "data")
    shutil.move(runyard.project / "data/languages.py", runyard.project)
    runyard.write(
        "mine.py",
        """
        from languages import Languages
        from runyard.spec.flag_table import Derived, FlagTable, NoEffect, To

        class Mine(Languages):
            flags = FlagTable(
                dict(lr=To("optim.lr"), data=To("data.train"), batch=Derived(), out=NoEffect("unused")),
                derive=lambda values, original, translation: translation.set_batch(values["batch"]),
            )
        """,
    )
    command = "python train.py --lr {lr} --batch 3 --data /mnt/words/words.txt --out $$PT_OUTPUT_DIR"
    runyard.write(
        "philly.yaml",
        f"""
        storage: {{words: {{container_name: words}}}}
        search:
          job_template: {{name: t, sku: G4, command: ["{command}"]}}
          type: grid
          params: [{{name: lr, values: [0.01]}}]
        """,
    )
    said = runyard(
        "run", "philly.yaml", "--recipe", "mine:Mine", "--mount", "/mnt/words=data", "train.steps=2"
    ).stderr
    assert "--out has no effect here" in said and "keeps the global batch of 12" in said
    run = runyard.json("show", "1")
    assert (run["status"], run["config"]["optim"]["lr"], run["config"]["train"]["batch_size"]) == (
        "done",
        0.01,
        12,
    )
    assert run["metrics"]["train/loss"] > 0
