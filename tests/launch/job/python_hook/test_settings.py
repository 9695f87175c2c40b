"""The settings that a script resolves, and what the hook leaves alone."""

import csv

import pytest

PARSER = """
    import argparse, os, pathlib, time
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--width", type=int, default=os.environ["WIDTH"])
    parser.add_argument("--data", default=pathlib.Path("a/b"))
    parser.add_argument("--api-key", default=os.environ["SAID"][::-1])
    parser.add_argument("--name", default=f"try-{os.getpid()}")
    parser.set_defaults(action=print, limit=float("inf"))
    given = parser.parse_args()
    print(f"loss={given.width + given.seed}")
"""


@pytest.mark.slow
def test_resolved_settings_are_listed_compared_and_grouped(runyard):
    runyard.write("train.py", PARSER)
    for width, seed in ((8, 1), (8, 3), (16, 1), (16, 3)):
        env = {"WIDTH": str(width), "SAID": "79-ruobrah-1284-mulp"}
        runyard("run", "--", "python", "train.py", "--batch-size", 4, "--seed", seed, env=env)
    reported = runyard.json("ls", "1")[0]["reported"]
    assert reported.pop("name").startswith("try-")
    assert reported == {"width": 8, "data": "a/b", "api_key": "<secret:API_KEY>", "limit": "inf"}
    assert not any(b"plum-4821" in path.read_bytes() for path in runyard.home.rglob("*") if path.is_file())
    assert "width" in runyard("ls").stdout.splitlines()[0].split()
    listed = list(csv.DictReader(runyard("ls", "--csv").stdout.splitlines()))
    assert [(row["width"], row["batch-size"]) for row in listed[1:3]] == [("8", "4"), ("16", "4")]
    assert listed[0]["reported.name"].startswith("try-") and "batch_size" not in listed[0]
    assert [run["id"] for run in runyard.json("ls", "--where", "width=16")] == [3, 4]
    assert any(line.split() == ["width", "8", "16"] for line in runyard("diff", 1, 3).stdout.splitlines())
    header, *rows = (line.split(",") for line in runyard("table", "--csv").stdout.splitlines())
    assert header[0] == "width" and [(row[0], float(row[1])) for row in rows] == [("8", 10), ("16", 18)]


@pytest.mark.slow
def test_hydras_references_are_followed_and_its_resolvers_are_not_called(runyard):
    runyard.write("conf/model/big.yaml", "width: 512")
    runyard.write(
        "conf/main.yaml", "defaults: [{model: big}, _self_]\nrate: 0.1\nwide: ${model.width}\nn: ${count:}"
    )
    runyard.write(
        "train.py",
        """
        import itertools, hydra, omegaconf
        counter = itertools.count()
        omegaconf.OmegaConf.register_new_resolver("count", lambda: next(counter))
        @hydra.main("conf", "main", version_base=None)
        def main(config):
            assert config.n == 0
        main()
        """,
    )
    runyard("run", "--", "python", "train.py", "rate=0.5")
    shown = runyard.json("show", "1")
    assert shown["config"] == {"rate": 0.5}
    assert shown["reported"] == {"model.width": 512, "wide": 512, "n": "${count:}"}


def test_the_hook_imports_nothing_that_the_script_does_not(runyard):
    runyard.write(
        "look.py", "import argparse, sys\nargparse.ArgumentParser().parse_args()\nprint(*sys.modules)"
    )
    runyard("run", "--", "sh", "-c", "python look.py; RUNYARD_CAPTURE=off python look.py")
    hooked, plain = (set(line.split()) for line in runyard("logs", "1").stdout.splitlines()[:2])
    assert {name.split(".")[0] for name in hooked - plain} == {"runyard_capture"}


def test_a_fault_in_the_hook_does_not_fail_the_job(runyard):
    runyard.write("hydra/__init__.py", "")
    runyard.write("hydra/core/__init__.py", "")
    runyard.write("hydra/core/utils.py", "def run_job():\n    return 7")
    runyard.write("train.py", "from hydra.core.utils import run_job\nassert run_job() == 7")
    runyard("run", "--", "python", "train.py")
    assert "settings from hydra.core.utils.run_job may be missing" in runyard("logs", "1").stdout
