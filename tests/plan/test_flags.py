"""A command's flags keep their meaning under overrides."""

import pytest

from runyard.base.errors import UserError
from runyard.plan.overrides import parse_sweep
from runyard.plan.planner import Invocation, make_plan
from runyard.spec.template import command_of
from runyard.spec.values import plain

DECLARED = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--langs", nargs="+")
parser.add_argument("--pair", nargs=2)
parser.add_argument("--remote", action="store_true")
parser.add_argument("-c", "--config")
parser.add_argument("--skip", action="append")
parser.add_argument("--size", type=int)
parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--pin-mem", action="store_true")
parser.add_argument("--unpinned", action="store_false", dest="pin_mem")
click.option("--shout/--whisper", default=True)
"""
HYDRA = """
import hydra

@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    print(config.lr, config.wd, config.model.depth, config.get("extra"))

main()
"""


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"options.py": DECLARED, "declared.py": "from options import parser", "hydra_app.py": HYDRA}
    for name, text in {**files, "silent.py": "", "data.txt": "", "other.txt": ""}.items():
        (tmp_path / name).write_text(text)

    def plan(words, *overrides, sweeps=()):
        invocation = Invocation(None, overrides=overrides, sweeps=sweeps, command=words.split())
        return [" ".join(command_of(job)) for job in make_plan(invocation, None).jobs]

    return plan


@pytest.mark.parametrize("script", ["declared.py", "silent.py"])
@pytest.mark.parametrize(
    ("typed", "override", "expected"),
    [
        ("--langs en fr --size 1", "langs=[de,it]", "--langs de it --size 1"),
        ("--langs en", "langs=[de,it]", "--langs de it"),
        ("--remote fit", "remote=false", "fit"),
        ("--remote fit", "remote=true", "--remote fit"),
        ("--tag a --tag b fit", "tag=[c,d,e]", "--tag c --tag d --tag e fit"),
        ("--tag a --tag b", "tag=c", "--tag c"),
        ("--config a data.txt", "config=b", "--config b data.txt"),
        ("--config auto", "config=false", "--config false"),
        ("--size 1 fit", "size=2", "--size 2 fit"),
    ],
)
def test_an_override_changes_its_own_flag_alone(commands, script, typed, override, expected):
    assert commands(f"python {script} {typed}") == [f"python {script} {typed}"]
    assert commands(f"python {script} {typed}", override) == [f"python {script} {expected}"]


@pytest.mark.parametrize(
    ("typed", "override", "expected"),
    [
        ("--langs en fr", "langs=de", "--langs de"),
        ("--config a fit", "config=b", "--config b fit"),
        ("--config a", "config=false", "--config false"),
        ("--pair a b fit", "pair=[c,d]", "--pair c d fit"),
        ("--skip a fit", "skip=[b,c]", "--skip b --skip c fit"),
        ("--langs=en --size 1", "langs=[de,it]", "--langs de it --size 1"),
        ("--size 1 2", "size=3", "--size 3 2"),
        ("--amp fit", "amp=false", "--no-amp fit"),
        ("--no-amp", "no_amp=False", "--amp"),
        ("--pin-mem", "pin_mem=false", "--unpinned"),
        ("--shout", "shout=false", "--whisper"),
    ],
)
def test_the_scripts_own_parser_settles_what_would_be_in_doubt(commands, typed, override, expected):
    assert commands(f"python declared.py {typed}", override) == [f"python declared.py {expected}"]


def test_what_is_in_doubt_is_refused_with_the_ways_to_say_it(commands):
    with pytest.raises(UserError, match=r"'langs=\[de\]'.*'langs=\[de,fr\]'"):
        commands("python silent.py --langs en fr", "langs=de")
    with pytest.raises(UserError, match="not clear"):
        commands("python silent.py --files data.txt other.txt", "files=x.txt")
    with pytest.raises(UserError, match="several places"):
        commands("python silent.py --tag a --size 1 --tag b", "tag=c")


def test_a_sweep_turns_off_a_switch_that_is_on_by_default(commands):
    expected = ["python declared.py --amp", "python declared.py --no-amp"]
    assert commands("python declared.py --amp", sweeps=["amp=true,false"]) == expected


def test_a_launchers_switch_does_not_take_the_script(commands):
    assert commands("torchrun --standalone silent.py", "standalone=false") == ["torchrun silent.py"]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("range(0,3)", [0, 1, 2]),
        ("range(3)", [0, 1, 2]),
        ("range(5, 0, -2)", [5, 3, 1]),
        ("range(0,0.4,0.1)", [0.0, 0.1, 0.2, 0.3]),
        ("choice(a, 1e-3)", ["a", 0.001]),
        ("tag(log,interval(1e-4,1))", {"low": 0.0001, "high": 1.0, "log": True}),
    ],
)
def test_hydras_sweep_syntax(text, values):
    assert plain(parse_sweep(f"x={text}").value) == values


@pytest.mark.parametrize("text", ["glob(*)", "range(3,0)", "range(0,1e9)", "range(a)", "range(0,3,0)"])
def test_a_sweep_function_without_values_is_refused(text):
    with pytest.raises(UserError, match="x="):
        parse_sweep(f"x={text}")


def test_hydras_multirun_is_a_sweep(commands):
    expected = [f"python hydra_app.py lr={lr} +seed={seed}" for lr in ("1e-3", "2") for seed in (0, 1)]
    assert commands("python hydra_app.py -m lr=1e-3,2 +seed=range(2)") == expected
    assert commands("python hydra_app.py --multirun lr=1e-3,2 +seed=range(2)") == expected
    assert commands("python hydra_app.py", sweeps=["lr=1e-3,2", "+seed=range(2)"]) == expected
    assert len(commands("python hydra_app.py -m lr=1,2 hydra/launcher=basic")) == 1
    with pytest.raises(UserError, match="--sweep 'lr=1,2'"):
        commands("python hydra_app.py", "lr=1,2")


def test_choosing_a_hydra_group_keeps_the_keys_typed_within_it(commands):
    typed = "python hydra_app.py model.depth=3"
    assert commands(typed, "model=big") == [f"{typed} model=big"]
    assert commands(typed, sweeps=["model=a,b"]) == [f"{typed} model=a", f"{typed} model=b"]


@pytest.mark.parametrize(("script", "value"), [("silent.py", "big"), ("hydra_app.py", "{depth: 4}")])
def test_a_section_whose_keys_the_command_uses_is_not_replaced(commands, script, value):
    with pytest.raises(UserError, match=r"model\.depth=VALUE"):
        commands(f"python {script} model.depth=3", f"model={value}")


def test_a_new_hydra_key_stands_beside_the_other_overrides(commands):
    expected = ["python hydra_app.py lr=1 wd=2 --config-name big"]
    assert commands("python hydra_app.py lr=1 --config-name big", "wd=2") == expected


@pytest.mark.slow
def test_a_fork_of_a_hydra_script_takes_keys_and_groups_that_were_not_typed(runyard):
    runyard.write("train.py", HYDRA)
    runyard.write("conf/config.yaml", "{defaults: [{model: small}, _self_], lr: 1, wd: 0}")
    runyard.write("conf/model/small.yaml", "depth: 2")
    runyard.write("conf/model/large.yaml", "depth: 9")
    assert runyard("run", "--", "python", "train.py", "lr=3").stdout.startswith("3 0 2 None\n")
    assert runyard("fork", 1, "wd=0.5", "model=large", "+extra=x").stdout.startswith("3 0.5 9 x\n")
    assert runyard("fork", 2, "model.depth=4", "extra=y").stdout.startswith("3 0.5 4 y\n")
    assert runyard("run", "--", "python", "train.py", "model.depth=5").stdout.startswith("1 0 5 None\n")
    assert runyard("fork", 4, "model=large").stdout.startswith("1 0 5 None\n")
    assert "Could not override 'wdd'" in runyard("fork", 1, "wdd=1", code=1).stdout


def test_hydra_keys_that_are_spelt_like_job_keys_or_packages_are_set_and_swept(commands):
    typed = "python hydra_app.py"
    for key in ("name", "tags", "resume", "db@x", "+db@x.y"):
        assert commands(typed, sweeps=[f"{key}=a,b"]) == [f"{typed} {key}=a", f"{typed} {key}=b"]
    assert commands(f"{typed} db@x=a", "db@x=b") == [f"{typed} db@x=b"]
    with pytest.raises(UserError, match="-- '~wd'"):
        commands(typed, "~wd=")


@pytest.mark.slow
def test_a_fork_asks_whose_key_is_meant_and_takes_hydras_other_overrides(runyard):
    runyard.write(
        "train.py",
        HYDRA.replace("config.lr, config.wd, config.model.depth, ", "config.name, config.x.depth, "),
    )
    runyard.write("conf/config.yaml", "{defaults: [{db@x: small}, _self_], name: a, extra: 1}")
    runyard.write("conf/db/small.yaml", "depth: 2")
    runyard.write("conf/db/large.yaml", "depth: 9")
    runyard("run", "name=first", "--", "python", "train.py", "+seed=1", "--config-name", "config")
    assert "config.name=VALUE for the script's, or job.name=VALUE" in runyard.refuses("fork", 1, "name=b")
    forked = runyard("fork", 1, "config.name=b", "job.name=c", "tags=t", "db@x=large", "--", "~extra")
    assert forked.stdout.startswith("b 9 None\n")
    assert runyard.json("show", 2)["name"] == "c"


BUILT_AT_RUN_TIME = """
import argparse
parser = argparse.ArgumentParser()
for flag, options in {
    "--amp": dict(action=argparse.BooleanOptionalAction, default=True),
    "--learning-rate": dict(dest="lr", type=float, default=1.0),
    "--layer-sizes": dict(type=int, nargs="+"),
    "--name": dict(),
    "--stuck": dict(action="store_true", default=True),
    "--trap": dict(type=bool),
}.items():
    parser.add_argument(flag, **options)
given = parser.parse_args()
print(given.amp, given.lr, given.layer_sizes, given.name)
"""


@pytest.mark.slow
def test_a_fork_uses_the_flags_that_the_scripts_parser_reported(runyard):
    runyard.write("train.py", BUILT_AT_RUN_TIME)
    runyard("run", "--", "python", "train.py", "--amp", "--stuck")
    forked = runyard("fork", 1, "amp=false", "lr=-1e-3", "layer_sizes=[1,2]", "name=x")
    assert forked.stdout == "False -0.001 [1, 2] None\n"
    assert "config.name=VALUE" in forked.stderr and "warning" not in runyard("logs", 2).stdout
    assert runyard("fork", 2, "amp=true", "lr=2", "config.name=y").stdout == "True 2.0 [1, 2] y\n"
    runyard("fork", 1, "--sweep", "lr=3,4")
    assert runyard("logs", 5).stdout.startswith("True 4.0")
    assert "cannot reach" in runyard.refuses("fork", 1, "trap=false")
    runyard("fork", 1, "stuck=false")
    assert "the script reported stuck=true" in runyard("logs", 6).stdout
    assert runyard.json("show", 6)["reported"]["stuck"] is True


@pytest.mark.slow
def test_a_reported_flag_is_not_added_where_it_would_not_reach_the_parser(runyard):
    runyard.write("train.py", BUILT_AT_RUN_TIME)
    runyard.write("go.sh", "python train.py")
    runyard.write("fixed.py", BUILT_AT_RUN_TIME.replace("parse_args()", "parse_args(['--amp'])"))
    for command in ("sh go.sh", "python fixed.py", "python train.py --learning-rate 2"):
        runyard("run", "--", *command.split())
        assert "cannot reach" in runyard.refuses("fork", "last", "lr=3")
