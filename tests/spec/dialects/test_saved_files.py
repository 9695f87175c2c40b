"""Files as people save and paste them, the limits, and files of any shape."""

import json
import re
import tracemalloc

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runyard.base.errors import UserError
from runyard.spec.pasted import clean

FORMATS = ["amulet", "beaker", "graphcore", "native", "wandb"]


def _flat(text):
    return re.sub(r"(?m)^ +", "", text)


def _numbered(text, pattern):
    return "".join(pattern.format(number, line) for number, line in enumerate(text.splitlines(), start=1))


def _on_a_page(text):
    return (
        f"Notifications\nFork 3\njob.yaml\n{_numbered(text, '{0}' + chr(10))}{text}Footer\n© 2024 Somebody\n"
    )


def _as_json(text):
    """Exponents without a dot are text to PyYAML, and JSON gets them as numbers spelled the same."""
    return re.sub(r'"(\de-\d)"', r"\1", json.dumps(yaml.safe_load(text), indent="\t"))


QUIET = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old line ends": lambda text: text.replace("\n", "\r").encode(),
    "tabs after values": lambda text: text.replace("\n", "\t\n\t\n", 2).replace("\n", " \t\n").encode(),
    "document marks": lambda text: f"---\n{text}...\n".encode(),
    "json": lambda text: _as_json(text).encode(),
    "counts as text": lambda text: re.sub(
        r"(Count|trials|size|min|max|iter|cpus): (\d+)", r'\1: "\2"', text
    ).encode(),
}
NOTICED = {
    "non-breaking spaces": (lambda text: text.replace(" ", "\u00a0").encode(), "non-breaking"),
    "fence": (lambda text: f"Try this:\n```yaml\n{text}```\nGood luck!".encode(), "skipped lines 1 to 2"),
    "tabs for indentation": (lambda text: text.replace("  ", "\t").encode(), "tabs were read"),
    "page": (lambda text: _on_a_page(text).encode(), "part of the page"),
    "page without numbers": (
        lambda text: f"9 lines (9 loc) · 1 KB\nRaw\n{text}".encode(),
        "part of the page",
    ),
    "cat -n": (lambda text: _numbered(text, "{:6}\t{}\n").encode(), "line numbers"),
    "numbers at the left": (lambda text: _numbered(text, "{:<4}{}\n").encode(), "line numbers"),
    "numbers and a space": (lambda text: _numbered(text, "{} {}\n").encode(), "line numbers"),
    "numbers and bars": (lambda text: _numbered(text, "{:>3} | {}\n").encode(), "line numbers"),
    "numbers between lines": (lambda text: _numbered(text, "{}\n{}\n").encode(), "line numbers"),
    "no indentation": (lambda text: _on_a_page(_flat(text)).encode(), "indentation was lost"),
}


@pytest.mark.parametrize("variant", [*QUIET, *NOTICED])
def test_a_variant_plans_like_the_clean_file(plan, samples, variant):
    change, notice = NOTICED.get(variant) or (QUIET[variant], None)
    for dialect in FORMATS:
        expected, changed = plan(samples[dialect]), plan(change(samples[dialect]))
        assert changed.jobs == expected.jobs, dialect
        assert notice in changed.notes if notice else changed.notes == expected.notes


def test_a_flattened_recipe_file(plan):
    text = "recipe: gpt2\nconfig:\n  train:\n    steps: 7\n  optim:\n    lr: 0.5\nresources:\n  cpus: 1\n"
    assert plan(_flat(text)).jobs == plan(text).jobs


def test_a_file_that_needs_no_indentation_is_left_alone(plan):
    planned = plan("description:\njobs:\n- name: a\n- name: b\ncommand: [echo,\nhello]")
    assert planned.each("command") == [["echo", "hello"]] * 2 and not planned.notes


def test_odd_characters_survive_json_and_the_native_form(plan):
    words = ["😀", "a\u00a0b", "“c”", "tail \n", "3e-4", "no", "```"]
    planned = plan(json.dumps({"command": ["echo", *words]}))
    assert planned.job["command"][1:] == words
    plan.keeps_in_native_form(planned)


def test_curly_quotes(plan):
    assert plan("command: [echo, “a, b”]").job["command"] == ["echo", "a, b"]
    assert plan("command: ['echo', “a”]").job["command"] == ["echo", "“a”"]


def test_a_scripts_own_numbers_and_fences_are_kept():
    script = "#!/bin/sh\ncat <<END\n1\n2\n3\n```\nEND\n"
    assert clean(script, "a.sh").text == script


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"command: ls\nenv:\n  A: 1\n\tB: 2\n", "job.yaml:4: this line is indented with a tab"),
        (b"command: ls\n# \xc3\xa9 \xff\n", "job.yaml:2: byte 0xff is not UTF-8"),
        (b"command: ls\n# caf\xe9\n", "job.yaml:2: byte 0xe9 is not UTF-8. Save the file as UTF-8"),
        ("command: ls\n".encode("utf-16-be"), "job.yaml:1: this line has a NUL byte"),
        (b"command: ls\n\x00\x01\x02", "job.yaml:2: this line has a NUL byte"),
        (b"command: ls\n\x01\x02", "job.yaml:2: this is not a text file"),
        (b"```\ncommand: a\n```\n```\ncommand: b\n```\n", "job.yaml:4: a second Markdown code block"),
        (b"```\ncommand: ls\nretries: x\n```\n", "job.yaml:3: retries should be"),
        (b"command: a\ncommand: b\n", "job.yaml:2: 'command' is already set on line 1"),
        (
            b"tasks:\n- name: a\nimage:\ndocker: b\nextra: c\n",
            "job.yaml:5: the file has lost its indentation",
        ),
        (
            b"method: grid\nparameters:\na:\nparameters:\nb:\nvalue: 1\nc:\nvalue: 2\n",
            "'c' fits in several places",
        ),
        (b"a: &a\nreplicas: 1\noptimizer:\nmomentum: 0.9\n", "'optimizer' may be a config or a part of one"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause_and_the_line(plan, content, cause):
    assert cause in plan.refuses(content)


def _doubling(first, rest):
    return first + "".join(rest.format(number + 1, number) for number in range(40))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "# " + "x" * (11 << 20), "larger than 10 MB"),
        (lambda: "tasks: " + "[" * 100_000, "nested more than 100 deep"),
        (lambda: _doubling("a0: &a0 [x]\n", "a{0}: &a{0} [*a{1}, *a{1}]\n"), "aliases expanded"),
        (
            lambda: _doubling("jobs: []\nenv_defaults:\n  A0: xx\n", "  A{0}: $A{1}$A{1}\n"),
            "longer than 10,000",
        ),
        (
            lambda: _doubling("method: grid\nparameters:\n", "  p{0}: {{min: 0, max: 99}}\n"),
            "limit is 100,000",
        ),
    ],
)
def test_past_a_limit_the_refusal_takes_little_memory(plan, make, cause):
    (plan.folder / "large.yaml").write_text(make())
    tracemalloc.start()
    try:
        assert cause in plan.refuses(plan.folder / "large.yaml")
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()


def _plans_or_refuses(plan, content):
    try:
        planned = plan(content)
    except UserError as error:
        assert "job.yaml" in str(error) and "\ue000" not in str(error)
    else:
        assert planned.jobs
        plan.keeps_in_native_form(planned)


def _spots(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _spots(tree[key])


_SCALARS = [
    None,
    True,
    0,
    -1,
    2,
    0.5,
    1e308,
    10**30,
    "",
    "a b",
    "/",
    "{",
    "{rate}",
    "$A",
    "{{.Env.A}}",
    "<run:x>",
    "\0",
]
_KEYS = [
    "name",
    "value",
    "values",
    "min",
    "max",
    "q",
    "source",
    "spec",
    "parameters",
    "env",
    "sweep",
    "a.b",
    "",
]
_VALUES = st.recursive(
    st.sampled_from(_SCALARS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=2),
    max_leaves=3,
)
_many = settings(max_examples=150, suppress_health_check=list(HealthCheck))


@pytest.mark.slow
@pytest.mark.parametrize("dialect", FORMATS)
@_many
@given(data=st.data())
def test_any_value_anywhere_gives_jobs_or_a_clear_error(plan, samples, dialect, data):
    tree = yaml.safe_load(samples[dialect])
    for _ in range(data.draw(st.integers(1, 2))):
        spots = list(_spots(tree))
        holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        if isinstance(holder, dict) and data.draw(st.booleans()):
            key = data.draw(st.sampled_from(_KEYS))
        holder[key] = data.draw(_VALUES)
    _plans_or_refuses(plan, yaml.safe_dump(tree, sort_keys=False).encode())


@_many
@given(data=st.data())
def test_any_damage_to_the_text_gives_jobs_or_a_clear_error(plan, samples, data):
    text = samples[data.draw(st.sampled_from(FORMATS))]
    content = data.draw(
        st.sampled_from([text, _flat(text), _on_a_page(text), _numbered(text, "{} {}\n")])
    ).encode()
    scraps = st.sampled_from([b"", b"\n", b"\t", b"- ", b": ", b"[", b"'", b"|", b"*a", b"```\n", b"1\n"])
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content = (
            content[:start]
            + data.draw(scraps | st.binary(max_size=3))
            + content[start + data.draw(st.integers(0, 20)) :]
        )
    _plans_or_refuses(plan, content)
