"""`parallel.*` and `resources.*` are resolved into each other, and each refusal names what would work."""

import re

import pytest

from runyard.base.errors import UserError
from runyard.plan.overrides import parse_overrides
from runyard.plan.planner import Invocation, make_plan, revise


def planned(words, spec="gpt2-tiny", **options):
    base = ["model.layers=4", "train.batch_size=8"] if spec == "gpt2-tiny" else []
    return make_plan(Invocation(spec, overrides=[*base, *words.split()], **options), None)


def shape(job):
    resources = job.resources
    return job.config["parallel"]["data"], resources.nodes, resources.processes, resources.gpus


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", (1, 1, None, None)),
        ("resources.gpus=4", (4, 1, 4, 4)),
        ("resources.gpus=0.5", (1, 1, None, 0.5)),
        ("resources.gpus=4 train.device=cpu", (1, 1, None, 4)),
        ("resources.processes=3", (3, 1, 3, None)),
        ("resources.nodes=2", (2, 2, None, None)),
        ("resources.nodes=2 resources.gpus=4", (8, 2, 4, 4)),
        ("parallel.data=2", (2, 1, 2, None)),
        ("parallel.data=2 resources.gpus=0", (2, 1, 2, 0)),
        ("parallel.data=4 resources.nodes=2", (4, 2, 2, None)),
        ("parallel.stages=[0,3,1]", (1, 1, 3, None)),
        ("parallel.stages=[3,1] parallel.data=2", (2, 1, 4, None)),
        ("parallel.stages=[3,1] resources.gpus=8", (4, 1, 8, 8)),
        ("parallel.stages=[3,1] resources.nodes=2", (1, 2, None, None)),
    ],
)
def test_either_side_gives_the_other(words, expected):
    (job,) = planned(words).jobs
    assert shape(job) == expected
    assert revise(job, parse_overrides(["train.steps=5"])).resources == job.resources


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("parallel.data=2", "parallel.data=1", (1, 1, 1, None)),
        ("parallel.data=2", "resources.processes=3", (3, 1, 3, None)),
        ("parallel.data=2", "resources.nodes=2", (4, 2, 2, None)),
        ("parallel.data=2", "parallel.stages=[2,2]", (2, 1, 4, None)),
        ("", "resources.gpus=4", (4, 1, 4, 4)),
        ("", "resources.nodes=2", (2, 2, None, None)),
        ("resources.gpus=4", "resources.gpus=2", (2, 1, 2, 2)),
        ("resources.gpus=4", "parallel.data=1", (1, 1, 1, 1)),
        ("resources.gpus=4", "parallel.stages=[2,2]", (2, 1, 4, 4)),
        ("parallel.stages=[2,2]", "parallel.stages=null", (1, 1, 1, None)),
    ],
)
def test_what_a_resume_or_fork_types_wins_over_the_record(first, then, expected):
    assert shape(revise(planned(first).jobs[0], parse_overrides(then.split()))) == expected


def test_a_sweep_over_replicas_gives_each_trial_its_processes():
    assert [job.resources.processes for job in planned("", sweeps=["parallel.data=1,2,4"]).jobs] == [
        None,
        2,
        4,
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("parallel.stages=[0,7,7,2]", "adds up to 16 layers, but the model has 4"),
        ("parallel.stages=[1,1,1]", "adds up to 3 layers"),
        ("parallel.data=9", "9 replicas cannot share a batch of 8 samples"),
        ("resources.gpus=16", "16 replicas cannot share"),
        ("parallel.data=2 resources.gpus=4", "takes 2 ranks, but the resources give 4"),
        ("parallel.data=3 resources.nodes=2", "takes 3 ranks, but the resources give 2"),
        ("parallel.stages=[2,2] resources.gpus=3", "3 ranks cannot share evenly"),
        ("parallel.stages=[2,2] parallel.data=2 resources.processes=3", "takes 4 ranks"),
        ("resources.processes=4 resources.gpus=2", "need a GPU each"),
        ("parallel.data=2 train.device=mps", "one process only"),
        ("resources.processes=8 train.device=xla", "from one process"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_would(words, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        planned(words)
    remedy = re.findall(r"[\w.]+=\S*[^\s.,]", str(refusal.value).partition("Use")[2].partition(", or")[0])
    assert remedy
    (job,) = planned("").jobs
    typed = dict(word.split("=") for word in [*words.split(), *remedy])
    assert revise(job, parse_overrides([f"{key}={value}" for key, value in typed.items()]))


def test_a_recipe_without_stages_points_to_sharding():
    with pytest.raises(UserError, match=r"cannot be cut.*parallel\.data=2 parallel\.shard=true"):
        planned("parallel.stages=[1,1]", "optimus-tiny")


def test_sharding_one_replica_is_not_ignored_in_silence():
    assert any("parallel.shard has no effect" in note for note in planned("parallel.shard=true").notes)


@pytest.mark.parametrize(
    ("words", "stages", "replicas"),
    [
        ("", None, 1),
        ("model.layers=2", None, 1),
        ("resources.gpus=2", None, 2),
        ("parallel.data=3", None, 3),
        ("resources.gpus=4", [0, 7, 7, 2], 1),
        ("resources.processes=8", [0, 7, 7, 2], 2),
    ],
)
def test_graphcores_stages_need_as_many_devices_or_the_model_runs_unsplit(shared, words, stages, replicas):
    file = str(shared / "formats/originals/configs.yml")
    plan = planned(words, file, recipe="dalle", configs=["L16_CLIP_vocab"])
    config = plan.jobs[0].config
    assert (config["parallel"]["stages"], config["parallel"]["data"]) == (stages, replicas)
    assert config["train"]["batch_size"] == 15
    assert any("runs unsplit" in note for note in plan.notes) == (stages is None)


@pytest.mark.parametrize("words", ["train.loss_scale=8", "train.weight_rounding=stochastic"])
def test_settings_of_half_precision_are_refused_without_it(words):
    with pytest.raises(UserError, match=r"train\.precision="):
        planned(words)


def test_xla_has_one_process_on_each_host_whatever_the_run_had_before():
    assert shape(planned("train.device=xla resources.nodes=16").jobs[0]) == (None, 16, None, None)
    assert shape(revise(planned("").jobs[0], parse_overrides(["train.device=xla"]))) == (None, 1, None, None)
    assert not planned("train.device=xla parallel.shard=true").notes
    assert "parallel.data has no effect" in planned("train.device=xla parallel.data=8").notes[0]
