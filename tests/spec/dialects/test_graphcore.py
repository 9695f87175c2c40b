import pytest


def batches(planned):
    return [int(description.split()[2]) for description in planned.each("description")]


def test_each_config_but_the_defaults_is_listed(plan, samples):
    planned = plan(samples["graphcore"])
    assert (planned.each("name"), batches(planned)) == (["small", "large"], [8, 32])
    assert plan(samples["graphcore"], configs=["defaults"]).job["config"] == {
        "learning_rate": 3e-4,
        "wandb": False,
    }


def test_merges_are_shallow_and_the_earlier_base_wins(plan):
    text = """
        a: &a {replicas: 1, precision: "16.16", rate: "3e-4", rounding: on, optim: {name: sgd, momentum: 0.9}}
        b: &b {replicas: 2, extra: 1}
        c: {<<: [*a, *b], optim: {name: adam}}
    """
    expected = {"replicas": 1, "precision": "16.16", "rate": 3e-4, "rounding": True, "extra": 1}
    assert plan(text, configs=["c"]).job["config"] == {**expected, "optim": {"name": "adam"}}


def test_flags_and_overrides_change_the_global_batch(plan, samples):
    flags = ["--batch-size", "3", "--wandb", "yes", "--layers-per-ipu", "2"]
    planned = plan(samples["graphcore"], "gradient_accumulation=5", configs=["large"], command=flags)
    assert batches(planned) == [60]
    assert (planned.values("wandb"), planned.values("layers_per_ipu")) == ([True], [[2]])
    plan.keeps_in_native_form(planned)


def test_a_command_is_planned_for_each_config(plan, samples):
    planned = plan(samples["graphcore"], command=["train", "{config}", "--lr={learning_rate}"])
    assert planned.each("command") == [["train", name, "--lr=3e-4"] for name in ("small", "large")]
    whole = plan(samples["graphcore"], configs=["defaults"], command=["train", "{*:flags}"])
    assert whole.job["command"] == ["train", "--learning_rate", "3e-4", "--wandb", "False"]


def test_a_given_global_batch_sets_the_accumulation(plan):
    described = plan("a: {micro-batch-size: 3, num-replicas: 2, global-batch-size: 20}").job["description"]
    assert described == "global batch 18 = micro-batch 3 x accumulation 3 x replicas 2 (rounded from 20)"
    popxl = "release:\n  a: {global_batch_size: 20, execution: {micro_batch_size: 3, data_parallel: 2}}"
    assert "job.yaml:2: a: global_batch_size 20 is not a multiple" in plan.refuses(popxl)


@pytest.mark.parametrize(
    ("overrides", "options", "cause"),
    [
        ((), {"configs": ["smal"]}, "no config named 'smal'. Did you mean 'small'?"),
        (("batch_sise=2",), {}, "Did you mean 'batch_size'?"),
        ((), {"command": ["--batch-sise", "2"]}, "Did you mean '--batch_size'?"),
        (("batch_size=0",), {}, "batch_size should be a whole number from 1 up"),
        ((), {"command": ["--wandb", "maybe"]}, "--wandb takes true or false"),
    ],
)
def test_mistakes(plan, samples, overrides, options, cause):
    assert cause in plan.refuses(samples["graphcore"], *overrides, **options)


def test_configs_without_a_base_are_known_by_their_common_keys(plan):
    assert plan("slow: {rate: 1}\nfast: {rate: 2}").each("name") == ["slow", "fast"]
    assert "unknown key" in plan.refuses("model: {depth: 1}\ntrain: {rate: 2}")


def test_config_is_refused_for_other_formats(plan, samples):
    assert "has none. Leave out --config" in plan.refuses(samples["beaker"], configs=["count"])
