"""From a laptop, through a jump host, to Slurm and to a workstation's queue, as an ordinary user."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from train.training import TINY, changed, prose

from runyard.base.readers import readers_of
from runyard.launch.ssh import installation

from support import cluster_ssh, wait_until
from support.cluster_fixtures import require

pytestmark = pytest.mark.slow

TRAIN = """
    import os, socket, sys
    print("host", socket.gethostname(), "user", os.getuid())
    print(f"step=1 loss={float(sys.argv[2]) * 2}")
    os.makedirs("out", exist_ok=True)
    open("out/best one.pt", "w").write(sys.argv[2])
    open("out/other.pt", "w").write("other")
"""
GATED = """
    import os, sys, time
    print("begun", flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    print("ended")
"""


def test_a_sweep_runs_on_slurm_and_is_read_forked_enlarged_pulled_and_removed_from_the_laptop(laptop):
    laptop.write("train.py", TRAIN)
    laptop("run", "--", "true")
    laptop("run", "--on", "big", "--sweep", "lr=1,2", "--", "python", "train.py", "--lr", "1")
    runs = laptop.json("ls")
    assert [(run["id"], run["status"], run["metrics"].get("loss")) for run in runs[1:]] == [
        (2, "done", 2),
        (3, "done", 4),
    ]
    assert re.search(rf"host node\d user {cluster_ssh.UID}", laptop("logs", "last").stdout)
    record = json.loads((laptop.home / "3/run.json").read_text())
    assert record["job"]["directory"] == record["code"]["root"] == str(laptop.project)
    assert not list(laptop.home.glob("*/tree/**/*.pt"))
    assert [file["path"] for file in laptop.json("files", 3)] == ["out/best one.pt", "out/other.pt"]
    assert Path(laptop("pull", "last", "out/best one.pt").stdout.strip()).read_text() == "2"
    assert not list(laptop.home.glob("3/tree/**/other.pt"))
    assert "has no file out/bset.pt" in laptop.refuses("pull", 3, "out/bset.pt")

    laptop.write("train.py", "raise SystemExit('edited')")
    laptop("fork", 2, "lr=5", "--on", "box")
    laptop("resume", "s1", "--sweep", "lr=3")
    assert [run["metrics"]["loss"] for run in laptop.json("ls", "4-5")] == [10, 6]
    assert [sweep["runs"] for sweep in laptop.json("ls", "--sweeps")] == [[2, 3, 5]]
    laptop("fork", 4, "--code", "current", code=1)
    assert "edited" in laptop("logs", 6).stdout and "exit code 1" in laptop("why", 6).stdout
    assert laptop("run", "--", "cat", "run:5/out/other.pt").stdout == "other"

    laptop("rm", "s1", "--force")
    assert sorted(path.name for path in laptop.far_home().glob("[0-9]*")) == ["4", "6"]
    commands = lambda: [" ".join(one.cmdline()) for one in laptop.cluster.processes("login")]  # noqa: E731
    wait_until(lambda: not any("runyard" in command for command in commands()), interval=0.2)


def test_a_recipe_begun_on_the_laptop_ends_on_the_cluster_with_the_weights_of_an_unbroken_run(laptop):
    laptop.write("book.txt", prose())
    config = changed(TINY, {"data.train": "book.txt", "train.steps": 6, "optim.schedule_steps": 12})
    laptop.write("job.yaml", json.dumps({"recipe": "gpt2", "config": config, "resources": {"cpus": 1}}))
    laptop("run", "job.yaml", "train.steps=12", "--on", "big")
    laptop("run", "job.yaml")
    assert "Copying run 2 to big" in laptop("resume", 2, "train.steps=12", "--on", "big").stderr
    assert "runyard pull 1" in laptop.refuses("export", 1, "model")
    laptop("pull", "1-2")
    unbroken, moved = (
        json.loads(next(laptop.home.glob(f"{run}/checkpoints/step-*12/manifest.json")).read_text())["files"]
        for run in ("1/attempt-1", "2/attempt-2")
    )
    weights = [name for name in unbroken if name.endswith(".safetensors")]
    assert weights and [moved[name] for name in weights] == [unbroken[name] for name in weights]
    assert json.loads((laptop.home / "2/attempt-2/training.json").read_text())["start_step"] == 6
    assert json.loads((laptop.home / "2/attempt-2/start.json").read_text())["supervisor"]["host"] != "laptop"


def test_an_sbatch_script_runs_there_and_its_notice_is_sent_from_there(laptop):
    told = laptop.there("told", "")
    laptop.write("job.sbatch", "#!/bin/bash\n#SBATCH --array=1-2\nsrun echo task $SLURM_ARRAY_TASK_ID\n")
    laptop("run", "job.sbatch", f"notify=hostname >> {told}", "--on", "big")
    assert "task 2" in laptop("logs", 2).stdout
    assert re.fullmatch(r"node\d\n", wait_until(told.read_text))


def test_a_local_run_that_a_remote_job_names_is_copied_once_and_removed_with_its_copy(laptop):
    laptop("run", "--on", "box", "--", "sh", "-c", "echo there > made.txt")
    laptop("run", "--", "sh", "-c", "echo here > made.txt")
    first = laptop("run", "--on", "box", "--", "cat", "run:last/made.txt")
    assert first.stdout == "here\n" and "Copying run 2" in first.stderr
    assert "Copying" not in laptop("fork", 3).stderr
    laptop("rm", 2, "--force")
    assert not (laptop.far_home() / "2").exists()


def test_what_was_pulled_after_the_end_outlives_a_clean_up_there(laptop):
    laptop("run", "--on", "box", "--", "sh", "-c", "echo a > a.pt; echo b > b.pt")
    pulled = Path(laptop("pull", 1, "a.pt").stdout.strip())
    for name in ("a.pt", "b.pt"):
        next(laptop.far_home().glob(f"1/tree/**/{name}")).unlink()
        laptop("pull", 1)
    assert [pulled.with_name(name).read_text() for name in ("a.pt", "b.pt")] == ["a\n", "b\n"]


def test_a_token_that_a_job_saved_there_is_closed_when_it_is_pulled(laptop):
    token = "hf_" + "madeQxLkTzWpRvNbYcHgJfDsAeUiOoKmZt"
    laptop.home.parent.chmod(0o755)
    laptop("run", "--on", "box", "--", "sh", "-c", f"echo {token[::-1]} | rev > a.txt; echo b > b.txt")
    pulled = Path(laptop("pull", 1, "a.txt").stdout.strip())
    laptop("pull", 1)
    assert [readers_of(pulled.with_name(name), Path("/")) for name in ("a.txt", "b.txt")] == ["owner", "all"]


def test_a_killed_run_is_copied_without_the_secrets_that_it_was_lent(laptop):
    secret = "p7Kq2xVb9Lm4Rt8Zw3"
    job = {"command": "echo made > made.txt; sleep 100", "env": {"password": secret}}
    laptop.write("job.yaml", json.dumps(job))
    laptop("run", "job.yaml", "--detach")
    wait_until(lambda: list(laptop.home.glob("1/tree/**/made.txt")), interval=0.2)
    laptop.cluster.kill("laptop")
    assert secret in next(laptop.home.glob("1/tree/**/job.yaml")).read_text()
    (laptop.project / "job.yaml").unlink()
    assert laptop("run", "--on", "box", "--", "cat", "run:1/made.txt").stdout == "made\n"
    assert (
        subprocess.run(["grep", "-rl", secret, laptop.far_home().parent], capture_output=True).stdout == b""
    )


def test_a_command_moves_to_the_cluster_and_back_with_its_files(laptop):
    line = "hostname >> hosts.txt; cat hosts.txt; test $(wc -l < hosts.txt) = 4"
    laptop.write("job.yaml", json.dumps({"command": line, "resume": {"command": line}}))
    laptop("run", "job.yaml", code=1)
    laptop("resume", 1, "--on", "box", code=1)
    laptop("resume", 1, "--on", "local", code=1)
    assert laptop("resume", 1, "--on", "box").stdout.split()[-4:] == ["laptop", "login", "laptop", "login"]


def test_an_offline_laptop_shows_the_last_state_with_its_age_and_catches_up(laptop):
    laptop.write("gated.py", GATED)
    gate = laptop.there("other", "").with_name("gate")
    laptop.target(sync_interval=0.2)
    for _ in range(2):
        laptop("run", "--on", "big", "--detach", "--", "python", "gated.py", gate)
    wait_until(lambda: "begun" in laptop("logs", 2).stdout, interval=0.5)
    laptop("cancel", 2)
    page = laptop.start("ui", "--port", "0", stderr=subprocess.DEVNULL)
    assert page.stdout.readline().startswith("http")
    wait_until(lambda: b"begun" in b"".join(path.read_bytes() for path in laptop.home.glob("1/*/log.txt")))
    with laptop.cluster.cut("laptop", "jump"):
        gate.touch()
        wait_until(
            lambda: "not answered" in "".join(map(Path.read_text, laptop.home.glob("remotes/*/contact*")))
        )
        assert re.search(r"running +as of \d+s ago", laptop("ls", 1).stdout)
    wait_until((laptop.home / "1/attempt-1/outcome.json").exists)  # by the page alone
    assert laptop.statuses() == ["done", "cancelled"]
    assert laptop("logs", 1, "-f").stdout == "begun\nended\n"


def test_named_data_goes_up_and_mapped_data_is_found_there(laptop):
    laptop.write(".gitignore", "*.bin\nsets/\n")
    big = laptop.write("it's big.bin", "x" * (2 << 20))
    laptop.write("unnamed.bin", "x" * (2 << 20))
    laptop.write("sets/a.txt", "a sample on the laptop")
    outside = laptop.write("../notes/$HOME `x`.txt", "outside\n").resolve()
    gone = laptop.write("../notes/gone.txt", "").resolve()
    mapped = laptop.there("sets/a.txt", "the whole set\n")
    laptop.target(paths={"sets": str(mapped.parent)})
    line = f'wc -c < "it\'s big.bin"; cat sets/a.txt; cat {outside.parent}/*; ls {outside.parent} | wc -l'
    laptop.write("job.yaml", json.dumps({"command": line, "inputs": [big.name, "sets"]}))
    first = laptop("run", "job.yaml", "--on", "box")
    assert first.stdout == f"{2 << 20}\nthe whole set\noutside\n2\n"
    assert "names it: unnamed.bin" in first.stderr
    assert json.loads((laptop.home / "1/run.json").read_text())["job"]["command"] == line
    gone.unlink()
    outside.write_text("changed\n")
    second = laptop("run", "job.yaml", "--on", "box")
    assert second.stdout.endswith("changed\n1\n") and "Sending 1 file " in second.stderr

    assert "nowhere is on neither machine" in laptop.refuses(
        "run", "job.yaml", "inputs=[nowhere]", "--on", "big"
    )
    laptop.target(paths={"sets": "/no/such/set"})
    assert "there is no /no/such/set" in laptop.refuses("run", "job.yaml", "--on", "big")
    laptop.target(max_upload="1M")
    assert "max_upload" in laptop.refuses("run", "job.yaml", "--on", "big")
    laptop.target()
    assert "a sample on the laptop" in laptop("run", "job.yaml", "--on", "box").stdout
    assert mapped.read_text() == "the whole set\n"


def test_what_is_mounted_may_be_on_either_machine_or_empty(laptop):
    require("bwrap")
    laptop.write("sets/a.txt", "sent\n")
    (empty := laptop.folder / "results").mkdir()
    mounts = ["/sets/a=./sets", f"/sets/b={laptop.there('b/b.txt', 'there').parent}", f"/results={empty}:rw"]
    words = [f"--mount={mount}" for mount in mounts]
    line = "cat /sets/*/*.txt > /results/both && cat /results/both"
    assert laptop("run", "--on", "box", *words, "--", "sh", "-c", line).stdout == "sent\nthere"


def test_a_live_run_whose_data_is_sent_anew_says_so(laptop):
    laptop.write("gated.py", GATED)
    data, gate = laptop.write("../sets/a.txt", "old").resolve(), laptop.there("a", "").with_name("gate")
    laptop("run", "--on", "box", "--detach", "--", "sh", "-c", f"python gated.py {gate}; cat ../sets/a.txt")
    data.write_text("newer")
    laptop("run", "--on", "box", "--", "cat", data)
    gate.touch()
    assert laptop("logs", 1, "-f").stdout.endswith("newer")
    assert [laptop.json("show", run)["attempts"][0]["changed_data"] for run in (1, 2)] == [[str(data)], []]


def test_mapped_data_does_not_change_under_a_live_run(laptop):
    laptop.write("gated.py", GATED)
    laptop.write("sets/a.txt", "a sample")
    whole, other = laptop.there("sets/a.txt", "the whole set"), laptop.there("other/a.txt", "another")
    gate = other.with_name("gate")
    laptop.target(paths={"sets": str(whole.parent)})
    laptop("run", "--on", "box", "--detach", "--", "sh", "-c", f"python gated.py {gate}; cat sets/a.txt")
    for paths in ({"sets": str(other.parent)}, None):
        laptop.target(paths=paths)
        assert "run 1 may be reading" in laptop.refuses("run", "--on", "box", "--", "cat", "sets/a.txt")
    gate.touch()
    assert laptop("logs", 1, "-f").stdout.endswith("the whole set")


def test_only_named_secrets_travel_and_none_is_stored_or_an_argument(laptop):
    values = {
        name: f"{name[0]}7Kq2xVb9Lm4Rt8Zw3" for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "password")
    }
    laptop.target(send_env=["HF_TOKEN"])
    laptop.write(".env", f"HF_TOKEN={values['HF_TOKEN']}\n")
    laptop.write("show.py", "import os, sys; print([os.environ.get(name, '')[:3] for name in sys.argv[1:]])")
    (laptop.folder / "bin/ssh").write_text(
        f'#!/bin/sh\necho "$*" >> {laptop.folder}/calls\nexec /usr/bin/ssh "$@"\n'
    )
    (laptop.folder / "bin/ssh").chmod(0o755)
    words = ["run", "--on", "big", f"env.password={values['password']}", "--", "python", "show.py", *values]
    env = {"AWS_SECRET_ACCESS_KEY": values["AWS_SECRET_ACCESS_KEY"]}
    assert laptop(*words, env=env).stdout == "['H7K', '', 'p7K']\n"
    places = [laptop.far_home().parent, laptop.home, laptop.folder / "calls"]
    assert subprocess.run(["grep", "-rl", "7Kq2xVb9Lm4Rt8Zw3", *places], capture_output=True).stdout == b""
    laptop.write("show.py", f"key = '{values['HF_TOKEN']}'")
    assert "show.py holds a secret" in laptop.refuses(*words)


def test_an_environment_is_built_once_for_each_list_without_torch_and_a_queued_job_keeps_its_own(laptop):
    cluster_ssh.stock(laptop.cluster, installation.requirements())
    for version in ("1.0", "2.0"):
        cluster_ssh.add_wheel(laptop.cluster, "greeting", version, {"greeting.py": f"VERSION = {version}"})
    laptop.target(python=None)
    laptop.write("src/mine.py", "NAME = 'first'")
    script = """
        import importlib.util, greeting, mine, runyard
        runyard.log(loss=greeting.VERSION)
        print(greeting.VERSION, mine.NAME, importlib.util.find_spec("torch"))
    """
    laptop.write("use.py", script)
    laptop.write("gated.py", GATED)
    laptop.write("requirements.txt", "-e .\n-r more.txt\n")
    laptop.write("more.txt", "greeting==1.0\n")
    gate = laptop.there("other", "").with_name("gate")
    assert "Building" in laptop("run", "--on", "big", "-d", "--", "python", "gated.py", gate).stderr
    assert "Building" not in laptop("run", "--on", "big", "-d", "needs=[1]", "--", "python", "use.py").stderr
    laptop.write("more.txt", "greeting==2.0\n")
    laptop.write("src/mine.py", "NAME = 'second'")
    assert laptop("run", "--on", "big", "--", "python", "use.py").stdout == "2.0 second None\n"
    gate.touch()
    laptop("wait", 2)
    assert laptop("logs", 2).stdout == "1.0 first None\n"
    assert [run["metrics"]["loss"] for run in laptop.json("ls", "2-3")] == [1, 2]
    assert "one at a time" in laptop.refuses("resume", 2, 3)

    laptop.write("more.txt", "greeting==3.0\n")
    message = laptop.refuses("run", "--on", "big", "--", "python", "use.py")
    assert "the environment for requirements.txt will not build" in message and "greeting==3.0" in message

    laptop.write("pyproject.toml", '[project]\nname = "mine"\nversion = "1"\ndependencies = ["greeting<2"]\n')
    (laptop.project / "requirements.txt").unlink()
    offline = ["--no-cache", "--no-index", "--find-links", laptop.cluster.folder / "wheels"]
    place = {"cwd": laptop.project, "env": {"PATH": laptop.env["PATH"]}}
    compiling = ["pip", "compile", "pyproject.toml", "-o", "pylock.toml"]
    for file, words in {"pyproject.toml": [], "pylock.toml": compiling, "uv.lock": ["lock"]}.items():
        if words:
            laptop.cluster.run("laptop", "uv", *words, *offline, **place)
        built = laptop("run", "--on", "box", "--", "python", "use.py")
        assert built.stdout == "1.0 second None\n" and f"for {file}" in built.stderr


def test_setup_comes_before_runyard_there_and_on_the_nodes(laptop):
    programs = Path(laptop.env["PATH"].split(":")[1])
    setup = ["echo loading", f"export PATH={programs}:$PATH PYTHONPATH=/nowhere SEEN=$SEEN-$(hostname)"]
    laptop.target(python=None, setup=setup)
    assert re.fullmatch(r"-login-node\d\n", laptop("run", "--on", "big", "--", "printenv", "SEEN").stdout)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ssh": "nowhere"}, "cannot reach big: ssh: Could not resolve hostname nowhere"),
        ({"ssh": "stranger"}, "Permission denied (publickey)"),
        ({"ssh": "-o UserKnownHostsFile=/dev/null -S none big"}, "Host key verification failed"),
        ({"folder": "/etc/runyard"}, "Permission denied"),
        ({"python": "/no/python"}, "there is no Python at /no/python"),
        ({"python": "python3"}, "cannot run this runyard: No module named"),
        ({"setup": ["module load cuda", "true"]}, "module: command not found"),
    ],
)
def test_a_target_that_cannot_be_used_gives_one_message_and_no_run(laptop, settings, cause):
    laptop.target(**settings)
    result = laptop("run", "--on", "big", "--", "true", code=1)
    assert cause in result.stderr and result.stderr.count("error:") == 1 and "Traceback" not in result.stderr
    assert not laptop.run_folders()


def test_a_package_of_another_version_there_is_named(laptop):
    old = laptop.there("old/pydantic.py", "VERSION = '1.10'").parent
    laptop.target(setup=[f"export PYTHONPATH={old}"])
    message = laptop("run", "--on", "big", "--", "true", code=1).stderr
    assert "cannot run this runyard" in message and "pydantic" in message and "Traceback" not in message
    assert not laptop.run_folders()


def test_a_job_that_slurm_refuses_is_not_left_queued(laptop):
    laptop.target(partition="none")
    result = laptop("run", "--on", "big", "--detach", "--", "true", code=1)
    assert "not submitted" in result.stderr and laptop.statuses() == ["failed"]


def test_a_full_disk_there_gives_one_message_and_the_next_submission_works(laptop):
    disk = laptop.there("disk/x", "").parent
    options = f"size=12M,uid={cluster_ssh.UID}"
    laptop.cluster.run("login", "mount", "-t", "tmpfs", "-o", options, "none", disk)
    laptop.target(folder=str(disk))
    laptop("run", "--on", "box", "--", "true")
    laptop.cluster.run("login", "sh", "-c", f"head -c 13M /dev/zero > {disk}/filler", check=False)
    laptop.write("new.py", "print('new')")
    result = laptop("run", "--on", "box", "--", "python", "new.py", code=1)
    assert "No space left on device" in result.stderr and result.stderr.count("\n") == 1
    laptop.cluster.run("login", "rm", disk / "filler")
    assert laptop("run", "--on", "box", "--", "python", "new.py").stdout == "new\n"
    assert laptop.statuses() == ["done", "done"]


def test_doctor_surveys_the_other_machine(laptop):
    assert [node["host"] for node in laptop.json("doctor", "--on", "box")["nodes"]] == ["login"]


def test_a_log_that_is_longer_than_one_message_comes_home_whole(laptop):
    laptop("run", "--on", "box", "--", "true")
    log = random.Random(0).randbytes(17 << 20)
    with (laptop.far_home() / "1/attempt-1/log.txt").open("ab") as file:
        file.write(log)
    laptop("pull", 1)
    assert (laptop.home / "1/attempt-1/log.txt").read_bytes() == log
    assert laptop.statuses() == ["done"]
