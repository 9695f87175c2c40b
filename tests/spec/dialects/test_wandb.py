import math
import statistics

import pytest

VALUES = "{rate: {value: 0.00001}, fast: {value: true}, slow: {value: no}, net.sizes: {value: [1, 2]}}"


def sweep(parameter, method="random", more=""):
    return f"program: t.py\nmethod: {method}\nparameters:\n  x: {parameter}\n{more}"


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--rate=1e-05", "--fast=True", "--slow=False", "--net.sizes=[1, 2]"]),
        ("args_no_equals", ["--rate", "1e-05", "--fast", "True", "--slow", "False", "--net.sizes", "[1, 2]"]),
        ("args_no_hyphens", ["rate=1e-05", "fast=True", "slow=False", "net.sizes=[1, 2]"]),
        ("args_no_boolean_flags", ["--rate=1e-05", "--fast", "--net.sizes=[1, 2]"]),
        ("args_append_hydra", ["+rate=1e-05", "+fast=True", "+slow=False", "+net.sizes=[1, 2]"]),
        ("args_override_hydra", ["++rate=1e-05", "++fast=True", "++slow=False", "++net.sizes=[1, 2]"]),
        ("args_json", ['{"rate": 1e-05, "fast": true, "slow": false, "net.sizes": [1, 2]}']),
        ("args_json_file", ["<run:config>"]),
        ("envvar:SEEN", ["mine"]),
        ("envvar:ABSENT_ONE", ["ABSENT_ONE"]),
        ("unheard_of", []),
    ],
)
def test_macros(plan, monkeypatch, macro, words):
    monkeypatch.setenv("SEEN", "mine")
    command = f"['${{env}}', '${{program}}', '${{{macro}}}']"
    planned = plan(f"program: t.py\nmethod: grid\nparameters: {VALUES}\ncommand: {command}")
    assert planned.job["command"] == ["/usr/bin/env", "t.py", *words]
    plan.keeps_in_native_form(planned)


def _log_mean(values):
    return statistics.mean(map(math.log, values))


@pytest.mark.parametrize(
    ("parameter", "holds"),
    [
        ("{min: 1, max: 3}", lambda xs: set(xs) == {1, 2, 3}),
        ("{min: 1, max: 3.0}", lambda xs: len(set(xs)) == 400 and 1 <= min(xs) < 1.1 and 2.9 < max(xs) <= 3),
        ("{distribution: uniform, min: 0, max: 1}", lambda xs: len(set(xs)) == 400),
        ("{distribution: q_uniform, min: 1, max: 9, q: 4}", lambda xs: set(map(repr, xs)) == {"0", "4", "8"}),
        ("{distribution: log_uniform, min: -8, max: -2}", lambda xs: abs(_log_mean(xs) + 5) < 0.3),
        ("{distribution: log_uniform_values, min: 1e-2, max: 1e2}", lambda xs: abs(_log_mean(xs)) < 0.4),
        ("{distribution: inv_log_uniform, min: 2, max: 8}", lambda xs: abs(_log_mean(xs) + 5) < 0.3),
        ("{distribution: inv_log_uniform_values, min: 1, max: 55}", lambda xs: abs(_log_mean(xs) - 2) < 0.2),
        ("{distribution: q_log_uniform, min: 0, max: 1.3}", lambda xs: set(xs) == {1, 2, 3, 4}),
        (
            "{distribution: q_log_uniform_values, min: 8, max: 32, q: 8}",
            lambda xs: set(xs) == {8, 16, 24, 32},
        ),
        (
            "{distribution: normal}",
            lambda xs: abs(statistics.mean(xs)) < 0.2 < 0.8 < statistics.stdev(xs) < 1.2,
        ),
        (
            "{distribution: q_normal, mu: 50, sigma: 9, q: 5}",
            lambda xs: {x % 5 for x in xs} == {0} and 50 in xs,
        ),
        ("{distribution: log_normal, mu: 3, sigma: 0.5}", lambda xs: abs(_log_mean(xs) - 3) < 0.1),
        ("{distribution: q_log_normal, mu: 3}", lambda xs: {type(x) for x in xs} == {int} and min(xs) >= 0),
        ("{distribution: beta, a: 8, b: 2}", lambda xs: abs(statistics.mean(xs) - 0.8) < 0.03),
        ("{distribution: q_beta, q: 0.5}", lambda xs: set(xs) == {0, 0.5, 1}),
        ("{values: [a, b], probabilities: [0.9, 0.1]}", lambda xs: 335 < xs.count("a") < 385),
        ("{distribution: constant, value: {a: 1}}", lambda xs: xs == [{"a": 1}] * 400),
    ],
)
def test_distributions(plan, parameter, holds):
    assert holds(plan(sweep(parameter), max_trials=400).values("x"))
    plan.keeps_in_native_form(plan(sweep(parameter), max_trials=5))


def test_grids(plan):
    assert plan(sweep("{distribution: q_uniform, min: 1, max: 2, q: 0.25}", "grid")).values("x") == [
        1,
        1.25,
        1.5,
        1.75,
    ]
    capped = plan(sweep("{min: 1, max: 9}", "grid", "  y: {values: [a, b]}\nrun_cap: 3"))
    assert [tuple(config.values()) for config in capped.each("config")] == [(1, "a"), (1, "b"), (2, "a")]


def test_nested_parameters_are_swept_one_by_one(plan):
    planned = plan(sweep("{parameters: {a: {values: [1, 2]}, b: {value: z}}}", "grid"), "x.b=w")
    assert [command[-1] for command in planned.each("command")] == [
        f"--x={{'a': {a}, 'b': 'w'}}" for a in (1, 2)
    ]


def test_numbers_written_as_text(plan):
    text = "  gpu: {value: '0'}\n  sizes: {values: ['8', '8,8']}\n  a.b: {parameters: {c: {values: [1e-4]}}}"
    planned = plan(sweep("{values: ['1e-5', '0.50']}", "grid", text))
    assert planned.jobs[0]["config"] == {"x": 1e-5, "gpu": "0", "sizes": "8", "a.b": {"c": 1e-4}}
    assert planned.jobs[-1]["command"][3] == "--x=0.50" and "quoted numbers of parameters.x" in planned.notes


def test_a_hydra_name_keeps_its_prefix(plan):
    text = "method: grid\ncommand: [go, '${args_no_hyphens}']\nparameters: {+model@a: {values: [1e-4]}}"
    assert plan(text).job["command"] == ["go", "+model@a=1e-4"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("min_iter: 3", (3, None, 3)),
        ("max_iter: 27, s: 2", (3, 27, 3)),
        ("max_iter: 8, s: 9, eta: 2", (1, 8, 2)),
    ],
)
def test_hyperband(plan, settings, expected):
    more = f"metric: {{name: loss, target: 0.5}}\nearly_terminate: {{type: hyperband, {settings}}}"
    planned = plan(sweep("{values: [1, 2]}", "grid", more)).sweep
    stop = planned.early_stop
    assert (stop.min_step, stop.max_step, stop.factor, stop.unit, planned.target) == (
        *expected,
        "report",
        0.5,
    )


def test_a_command_stands_in_for_a_missing_program(plan):
    text = "method: grid\nparameters: {x: {values: [1]}}"
    assert "something to run" in plan(text).missing
    assert plan(text, command=["./go"]).job["command"] == ["./go", "--x=1"]


def test_the_program_is_found_from_the_current_folder(plan):
    (plan.folder / "sweeps").mkdir()
    (plan.folder / "t.py").touch()
    assert plan(sweep("{value: 1}", "grid"), name="sweeps/a.yaml").plan.jobs[0].directory == str(plan.folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            sweep("{min: 0.1, max: 1}", "grid"),
            "job.yaml:4: parameters.x is uniform, which a grid cannot list",
        ),
        (sweep("{min: 2, max: 1}"), "must be below max"),
        (sweep("{distribution: log_unifrom, min: 1, max: 2}"), "Did you mean 'log_uniform'?"),
        (sweep("{values: [1, 2], probabilities: [0.5, 0.6]}"), "add up to 1"),
        (sweep("[1, 2]"), "needs `value:`"),
        (sweep("{value: 1}", "bayes"), "metric.name is required"),
        (sweep("{value: 1}", "custom"), "set sweep.method=random"),
        ("program: t.py\nparameters: {x: {value: 1}}", "method is required"),
    ],
)
def test_mistakes(plan, text, cause):
    assert cause in plan.refuses(text)
