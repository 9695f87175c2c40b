import ast
import json
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.spec.dialects.amulet.expressions import Evaluator


def search(command="echo {x}", values="[1, 2]", name="t", kind="type: grid"):
    return f"""
        search:
          job_template:
            name: {json.dumps(name)}
            command: [{json.dumps(command)}]
          params:
            - {{name: x, values: {values}}}
          {kind}
    """


@pytest.mark.parametrize(
    ("sku", "expected"),
    [
        ("G4", (1, 4, None, None)),
        ("2x G8", (2, 8, None, None)),
        ("NDv4:4x40G8-A100-IB@westus", (4, 8, None, None)),
        ("16C2", (1, 0, 2, 16 << 30)),
        ("8xC1", (8, 0, 1, None)),
    ],
)
def test_skus(plan, sku, expected):
    resources = plan(f"jobs: [{{name: a, sku: '{sku}', command: [ls]}}]").job["resources"]
    assert tuple(resources[key] for key in ("nodes", "gpus", "cpus", "memory")) == expected


def test_processes_per_node(plan):
    text = "jobs: [{{sku: 2xG4, process_count_per_node: {}, command: [ls]}}]"
    assert plan(text.format(-1)).job["resources"]["processes"] == 4
    assert plan(text.format(1)).job["command"] == "ls"
    assert '"$NODE_RANK" = 0' in plan(text.format(0)).job["command"]


def test_variables(plan, monkeypatch):
    monkeypatch.setenv("SEEN", "mine")
    planned = plan("""
        env_defaults: {SEEN: default, OTHER: 2}
        target: {name: $IDLE_ONE}  # $IN_A_COMMENT
        jobs:
          - command: echo $SEEN ${OTHER} $$HOME $$(pwd) $CONFIG_DIR $ABSENT_ONE
    """)
    assert planned.job["command"] == f"echo mine 2 $HOME $(pwd) {plan.folder} ${{ABSENT_ONE}}"
    assert planned.missing.startswith("the variable ABSENT_ONE, which job.yaml:4 uses")
    assert len(planned.plan.missing) == 1 and "use them: IDLE_ONE." in planned.notes


def test_the_files_folder_stays_one_word(plan):
    (folder := plan.folder / "my {x} $HOME's").mkdir()
    for text in (search("cat $CONFIG_DIR/a", "[1]"), 'jobs: [{sku: C1, command: cat "$CONFIG_DIR/a"}]'):
        assert shlex.split(plan(text, name=folder / "job.yaml").job["command"]) == ["cat", f"{folder}/a"]


def test_format_strings(plan, monkeypatch):
    monkeypatch.setenv("BRACED", "{x}")
    command = "run {x:.1f} {{x}} '{{\"a\": {x}}}' $${x} $BRACED {job_name} {search_type} {experiment_name:s}"
    planned = plan(search(command, name="n_{auto:s}"))
    assert planned.jobs[1]["command"] == "run 2.0 {x} '{\"a\": 2}' ${x} {x} n_x_2 grid job"
    plan.keeps_in_native_form(planned)
    first, second = plan(search("echo {random_string:s}")).each("command")
    assert first != second and len(first) == len("echo 12345678")


def test_values_are_inserted_as_python_formats_them(plan):
    planned = plan(search(values='[0.00001, 1e-5, true, no, null, "--a 1", "", [1, a]]'))
    texts = ["1e-05", "1e-5", "True", "False", "None", "--a 1", "", "[1, 'a']"]
    assert planned.each("command") == [f"echo {text}" for text in texts]
    plan.keeps_in_native_form(planned)


def test_an_override_stays_text(plan):
    assert plan(search(), "x=a; rm b").job["command"] == "echo 'a; rm b'"


def test_hyperdrive(plan):
    kind = """max_trials: 40
          metrics: [{name: acc, goal: maximize}]
          early_termination: {policy: bandit, delay_evaluation: 5}"""
    planned = plan(search(values="'loguniform(-4, -2)'", kind=kind))
    sweep = planned.sweep
    assert (sweep.method, sweep.goal, sweep.parallel, sweep.early_stop.min_step) == (
        "bayes",
        "maximize",
        1,
        5,
    )
    assert np.exp(-4) <= min(planned.values("x")) < 0.03 < 0.09 < max(planned.values("x")) <= np.exp(-2)
    unguided = plan(search(values="'quniform(0, 10, 5)'", kind="max_trials: 20"))
    assert set(unguided.values("x")) == {0, 5, 10} and "so the trials are random" in unguided.notes


def test_include_keeps_anchors(plan):
    (plan.folder / "base.yaml").write_text("lines: &lines [echo one]\n")
    assert (
        plan("requires: !include base.yaml\njobs: [{sku: C1, command: *lines}]").job["command"] == "echo one"
    )
    assert "includes itself" in plan.refuses("requires: !include job.yaml\njobs: []")
    assert "!include is not supported" in plan.refuses("command: ls\nconfig: !include base.yaml")


def test_unknown_keys_are_listed(plan):
    notes = plan("jobs:\n- {sku: G1, command: ls, priority: high, skus: 3}").notes
    assert "No effect here: jobs.priority." in notes
    assert "job.yaml:2: jobs.skus is unknown, so it has no effect here. Did you mean 'sku'?" in notes


def test_a_list_of_shell_lines_tells_amulet_from_native(plan):
    assert (
        plan("jobs: [{name: a, command: [cd src, python a.py]}]").job["command"]
        == "set -e\ncd src\npython a.py"
    )
    assert plan("jobs: [{name: a, command: [python, a.py]}]").job["command"] == ["python", "a.py"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (search("echo {y}"), "job.yaml:4: {y} is not a parameter"),
        (search("echo }"), "job.yaml:4: Single '}'"),
        (search("echo {{{x}}}"), "inside its own braces"),
        (search(values="'uniform(0, 1)'"), "job.yaml:6: search.params x is continuous"),
        (search(values="[]"), "at least one value"),
        (search(kind="type: gird"), "Did you mean 'grid'?"),
        ("jobs:\n- {sku: big, command: ls}", "job.yaml:2: jobs.sku is wrong: 'big' is not of the form G4"),
        ("jobs:\n- sku: G1\n  command:\n  - echo a: b", "job.yaml:4: jobs.command should hold text"),
    ],
)
def test_mistakes(plan, text, cause):
    assert cause in plan.refuses(text)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (" np.arange(0.1, 1, 0.1)", np.arange(0.1, 1, 0.1)),
        ("2e-5 * 2.**np.arange(-3, 3)", 2e-5 * 2.0 ** np.arange(-3, 3)),
        ("np.linspace(0, 0.7, 8)", np.linspace(0, 0.7, 8)),
        ("numpy.linspace(1, 10, num=4, endpoint=False).astype(int)", [1, 3, 5, 7]),
        ("np.round(np.logspace(-3, 0, 4), 4).tolist()", [0.001, 0.01, 0.1, 1.0]),
        ("np.array([1, 2.5])[::-1] + 1", [3.5, 2.0]),
        ("[10**(-n) for n in range(6, 2, -1) if n % 2]", [1e-5, 1e-3]),
        ("[f'{a}-{b:02d}' for a, b in zip('xy', (1, 2))] + [None] * 2", ["x-01", "y-02", None, None]),
        ("choice(range(3))", [0, 1, 2]),
    ],
)
def test_expressions_give_what_python_and_numpy_give(expression, expected):
    expected = expected.tolist() if isinstance(expected, np.ndarray) else expected
    assert repr(Evaluator().evaluate(expression)) == repr(expected)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("open('made', 'w')", "does not call open"),
        ("__import__('os').getcwd()", "does not call"),
        ("[].__class__", "not among the expressions"),
        ("[lambda: 1]", "not among the expressions"),
        ("9**9**9", "too large"),
        ("range(10**12)", "more than 100,000 values"),
        ("np.arange(0, 1, 1e-12)", "more than 100,000 values"),
        ("'a' * 10**10", "more than 100,000 values"),
        ("[[0] * 99999] * 99999", "too many steps"),
        pytest.param(
            "[0 for a in range(9999) for b in range(9999)]", "too many steps", marks=pytest.mark.slow
        ),
        ("[f'{1:999999999}']", "width is too large"),
        ("[1 / 0]", "division by zero"),
        ("adam", "put text in quotes"),
    ],
)
def test_expressions_are_restricted_and_bounded(plan, expression, cause):
    message = plan.refuses(search(values=json.dumps(expression)))
    assert message.startswith("job.yaml:6:") and cause in message
    assert not (plan.folder / "made").exists()


_ATOMS = st.sampled_from(
    ["0", "1", "-2", "3", "0.5", "1e308", "10**70", "'a'", "None", "[]", "n", "int", "np.pi"]
)
_SHAPES = [
    *(f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "/", "//", "%", "**", "<", "in", "or")),
    *(
        "[{}, {}]",
        "{}[{}]",
        "{}[:{}]",
        "[{} for n in {}]",
        "[*{}, -{}]",
        "f'{{{}}}{{n:{{{}}}}}'",
        "({}).astype({})",
    ),
    *(
        f"{name}({{}}, {{}})"
        for name in ("range", "round", "np.arange", "np.geomspace", "np.array", "zip", "max")
    ),
    *(
        f"{name}({{}}, {{}})"
        for name in ("choice", "uniform", "lognormal", "np.linspace", "np.log", "sorted", "int")
    ),
]


@settings(max_examples=400)
@given(
    st.recursive(
        _ATOMS, lambda inner: st.builds(str.format, st.sampled_from(_SHAPES), inner, inner), max_leaves=6
    )
)
def test_any_expression_gives_plain_values_or_a_reason(expression):
    try:
        value = Evaluator().evaluate(expression)
    except ValueError as error:
        assert str(error)
    else:
        assert not isinstance(value, list) or ast.literal_eval(repr(value)) == value
