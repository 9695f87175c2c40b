"""Seeded properties of grids, overrides and templates."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.base.errors import UserError
from runyard.plan import trials
from runyard.plan.overrides import parse_overrides, parse_sweep
from runyard.plan.planner import Invocation, make_plan
from runyard.spec.dialects import command_line
from runyard.spec.job import Job
from runyard.spec.sweep import Choice, Normal, Range, SweepSettings
from runyard.spec.template import command_of, recorded_command, render_command
from runyard.spec.values import as_text, assign, flatten, lookup, plain

keys = st.from_regex(r"[a-d]{1,3}", fullmatch=True)
texts = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=12)
awkward = st.lists(st.sampled_from([*"'\"\\$`(){} \n;#*é!a", "$(echo x)", "{a}", "--"]), max_size=6).map(
    "".join
)
scalars = st.one_of(st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), texts)
grids = st.dictionaries(
    keys, st.lists(scalars, min_size=1, max_size=4, unique_by=as_text), min_size=1, max_size=4
)


def expand(parameters, limit=None, **options):
    return trials.expand(SweepSettings(parameters={"a": 1}, **options), parameters, limit)


def signatures(found):
    return [json.dumps(values) for values in found]


@pytest.mark.slow
@given(grids)
def test_a_grid_has_each_combination_once_with_the_last_key_fastest(grid):
    found = expand({key: Choice(values) for key, values in grid.items()})
    assert signatures(found) == signatures(
        dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())
    )


@pytest.mark.slow
@given(grids, st.integers(1, 30), st.integers(0, 9))
def test_a_limited_grid_is_a_subset_that_a_higher_limit_only_adds_to(grid, limit, seed):
    parameters = {key: Choice(values) for key, values in grid.items()}
    fewer, more, whole = (
        signatures(expand(parameters, most, seed=seed)) for most in (limit, limit + 3, None)
    )
    assert len(set(fewer)) == len(fewer) == min(limit, len(whole))
    assert set(fewer) <= set(more) <= set(whole)


def test_a_huge_grid_is_sampled_without_being_listed_and_refused_without_a_limit():
    parameters = {f"k{number}": Choice(list(range(10))) for number in range(40)}
    assert len(set(signatures(expand(parameters, 5)))) == 5
    with pytest.raises(UserError, match="--max-trials"):
        expand(parameters)


def test_random_draws_follow_their_distributions_and_their_seed():
    parameters = {
        "lr": Range(low=1e-5, high=1e-1, log=True),
        "layers": Range(low=1, high=3),
        "dropout": Range(low=0.0, high=0.3, step=0.1),
        "noise": Normal(mean=5, deviation=0.1),
        "often": Choice(["a", "b"], [9, 1]),
    }
    found = expand(parameters, 2000, method="random")
    columns = {key: [values[key] for values in found] for key in parameters}
    assert min(columns["lr"]) >= 1e-5 and max(columns["lr"]) <= 1e-1
    assert sum(lr < 1e-3 for lr in columns["lr"]) == pytest.approx(1000, abs=80)
    assert set(columns["layers"]) == {1, 2, 3}
    assert set(columns["dropout"]) == {0.0, 0.1, 0.2, 0.3}
    assert sum(columns["noise"]) / 2000 == pytest.approx(5, abs=0.01)
    assert columns["often"].count("a") == pytest.approx(1800, abs=60)
    assert (
        found[:7] == expand(parameters, 7, method="random") != expand(parameters, 7, method="random", seed=1)
    )


@pytest.mark.slow
@given(
    st.lists(keys, min_size=1, max_size=3).map(".".join),
    scalars,
    st.dictionaries(keys, st.dictionaries(keys, scalars, min_size=1)),
)
def test_an_override_sets_its_key_and_no_other(key, value, tree):
    before = json.dumps(tree)
    changed = assign(tree, key, value)
    assert lookup(changed, key) == value
    assert json.dumps(tree) == before
    assert {
        name: old for name, old in flatten(tree).items() if not f"{name}.".startswith(f"{key}.")
    }.items() <= flatten(changed).items()


@given(
    st.one_of(
        st.booleans(),
        st.integers(),
        st.floats(allow_nan=False, allow_infinity=False),
        st.lists(st.integers()),
    )
)
def test_a_typed_override_keeps_its_value_and_type(value):
    (override,) = parse_overrides([f"a={json.dumps(value)}"])
    assert repr(plain(override.value)) == repr(value)


@given(st.one_of(texts, awkward).filter(lambda text: not text.startswith(("'", '"'))))
def test_an_override_reaches_the_program_as_it_was_typed(text):
    invocation = Invocation(command=["program", "--a", "0"], overrides=[f"a={text}"])
    assert command_of(make_plan(invocation, None).jobs[0]) == ["program", "--a", text]


@given(
    st.lists(
        st.one_of(
            texts,
            awkward,
            keys.map("--{}".format),
            keys.map("{}=1.0".format),
            st.sampled_from(["3e-4", "-1", "True", "a.b=2", "--a.b", "{a}", "{{a}}"]),
        ),
        max_size=8,
    )
)
def test_a_bare_command_runs_as_it_was_typed(arguments):
    draft = command_line.read(["program", *arguments], Path())
    assert render_command(draft.data["command"], draft.data["config"]) == ["program", *arguments]


def test_the_three_ways_to_write_a_setting_become_config_keys():
    words = (
        "python t.py --lr 3e-4 --batch-size=8 model.depth=2 +tag=x --fast --sizes 1 2 --in a --in b".split()
    )
    overrides = ["batch_size=16", "fast=false", "sizes=[3,4,5]", "tag=y"]
    job = make_plan(Invocation(command=words, overrides=overrides), None).jobs[0]
    assert job.config == {
        "lr": 3e-4,
        "batch-size": 16,
        "model": {"depth": 2},
        "tag": "y",
        "fast": False,
        "sizes": [3, 4, 5],
        "in": ["a", "b"],
    }
    assert (
        " ".join(command_of(job))
        == "python t.py --lr 3e-4 --batch-size=16 model.depth=2 +tag=y --sizes 3 4 5 --in a --in b"
    )


@pytest.mark.parametrize(
    "template",
    [
        "printf '<%s>' {a}",
        "printf '<%s>' '{a}'",
        'printf "<%s>" "{a}"',
        '# it\'s {a}\nprintf %s "$(printf \'<%s>\' "{a}")"',
        'x="it\'s"; printf %s "$(cat <<END\n<{a}>\nEND\n)"',
        "head -c -1 <<'END'\n<{a}>\nEND",
    ],
)
@settings(max_examples=40)
@given(value=awkward)
def test_a_value_stays_text_wherever_it_stands_in_a_shell_line(template, value):
    line = render_command(template, {"a": value})
    assert subprocess.run(["bash", "-c", line], capture_output=True, text=True).stdout == f"<{value}>"


@pytest.mark.parametrize("shell", [["bash", "-c"], ["env", "A={a}", "/bin/sh", "-ec"]])
def test_a_value_stays_text_for_a_shell_that_a_list_starts(shell):
    config = {"a": "it's $(echo code); echo *", "code": "echo ran"}

    def printed(*words):
        return subprocess.check_output(render_command([*shell, *words], config), text=True)

    assert printed("printf '<%s>' {a} \"$0\"", "x{a}") == f"<{config['a']}><x{config['a']}>"
    assert printed("{code}") == printed("true; {code:raw}") == "ran\n"


@pytest.mark.parametrize(
    "command",
    [
        "bash -c \"printf '<%s>' {a}\"",
        'true && X=1 env sh -ec \'printf "<%s>" "{a}"\' | cat',
        "bash <<END\nprintf '<%s>' {a}\nEND",
        ["flock", "/dev/null", "sh", "-c", "bash -c 'printf \"<%s>\" {a}'"],
        f"{sys.executable} -c 'import sys; print(end=f\"<{{sys.argv[1]}}>\")' {{a}}",
        f'{sys.executable} -c \'print(end="<" + input() + ">")\' <<END\n{{a}}\nEND',
    ],
)
def test_a_value_stays_text_through_every_interpreter_on_its_way(command):
    value = 'it\'s "$(echo b)" `echo c`; \\ *'
    words = render_command(command, {"a": value})
    words = ["bash", "-c", words] if isinstance(words, str) else words
    assert subprocess.check_output(words, text=True) == f"<{value}>"


def test_zsh_gets_a_value_quoted():
    assert render_command(["zsh", "-lc", "echo {a}"], {"a": "b; c"}) == ["zsh", "-lc", "echo 'b; c'"]


@pytest.mark.parametrize(
    "command",
    [
        ["python3", "-uc", "print('{a}')"],
        ["uv", "run", "--python", "python3.12", "perl", "-e", "print '{a}'"],
        "cd x; python -W ignore -c \"print('{a}')\"",
        "python - one <<'END'\nprint('{a}')\nEND",
        ["sh", "-c", "Rscript -e 'cat(\"{a}\")'"],
    ],
)
def test_a_value_that_would_be_another_languages_code_is_refused_with_the_remedy(command):
    assert "runs/a b" in str(render_command(command, {"a": "runs/a b"}))
    with pytest.raises(UserError, match=r"would be read as code.*env:.*:raw"):
        render_command(command, {"a": "it's"})
    assert "it's" in "".join(
        recorded_command(Job(name="old", directory="/", command=command, config={"a": "it's"}))
    )


def test_a_value_that_cannot_be_quoted_is_refused():
    with pytest.raises(UserError, match="env:"):
        render_command("echo $(( {a} + 1 ))", {"a": "x[$(touch oops)]"})


def test_other_braces_are_the_shells():
    line = "echo ${a} {b,c} {} {{a}} | awk '{print $1}' # {a:.2f}"
    assert render_command(line, {"a": 1}) == "echo ${a} {b,c} {} {a} | awk '{print $1}' # 1.00"


def test_sweep_values_split_at_commas_outside_brackets_and_quotes():
    assert plain(parse_sweep('a=1e-4,[1,2],"x,y",it\'s').value) == [1e-4, [1, 2], "x,y", "it's"]
