"""Every secret here is made up."""

import hashlib
import subprocess

import pytest

from runyard.launch.job_log import JobLog
from runyard.spec.secrets import Secrets, is_secret_name

FLAG, VARIABLE = "made-up-flag-value-1", "made-up-variable-value-2"
# Shows what arrived without printing it, then prints it as a careless script would.
SCRIPT = """
    import hashlib, os, sys
    got = [sys.argv[sys.argv.index("--hub_token") + 1], os.environ["HF_TOKEN"]]
    print(hashlib.sha256(" ".join(got).encode()).hexdigest())
    sys.exit(f"could not log in with {got}")
"""
ARRIVED = hashlib.sha256(f"{FLAG} {VARIABLE}".encode()).hexdigest()


def leaks(runyard, *outputs):
    stored = {
        str(path): path.read_bytes().decode(errors="replace")
        for path in runyard.home.rglob("*")
        if path.is_file()
    }
    texts = {**stored, **{str(output.args): output.stdout + output.stderr for output in outputs}}
    return [place for place, text in texts.items() if FLAG in text or VARIABLE in text]


def test_secrets_reach_the_job_and_nothing_else(runyard):
    runyard.write("train.py", SCRIPT)
    words = [
        "--",
        "python",
        "train.py",
        "--hub_token",
        FLAG,
        "--max_tokens",
        "512",
        "--tokenizer",
        "wordpiece",
    ]
    env = {"HF_TOKEN": VARIABLE}
    ran = runyard("run", *words, env=env, code=1)
    assert ARRIVED in ran.stdout
    outputs = [
        ran,
        runyard("plan", *words, env=env),
        runyard("plan", "--json", *words, env=env),
        runyard("show", "1"),
    ]
    outputs.append(runyard("run", f"hub_tokn={VARIABLE}", *words, env=env, code=2))
    assert leaks(runyard, *outputs) == []
    assert runyard.json("show", "1")["config"] == {
        "hub_token": "<secret:HUB_TOKEN>",
        "max_tokens": 512,
        "tokenizer": "wordpiece",
    }

    for command in ("resume", "fork"):
        assert "HUB_TOKEN" in runyard.refuses(command, "1", env=env)
        assert ARRIVED in runyard(command, "1", env={**env, "HUB_TOKEN": FLAG}, code=1).stdout
        assert ARRIVED in runyard(command, "1", f"hub_token={FLAG}", env=env, code=1).stdout
    assert "HF_TOKEN was set" in runyard("fork", "1", f"hub_token={FLAG}", code=1).stderr
    assert leaks(runyard) == []


def test_secrets_in_files_stay_out_of_snapshots_and_patches(runyard):
    runyard.write("train.py", SCRIPT)
    for name in ("job.yaml", "notes.txt", ".env"):
        runyard.write(name, "\n")
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=T", "-c", "user.email=t@example.org", "commit", "-m", "Start"],
    ):
        subprocess.run(["git", *arguments], cwd=runyard.project, check=True, capture_output=True)
    runyard.write(
        "job.yaml",
        f"""
        command: cat .env >/dev/null && python train.py --hub_token {FLAG} --x {{x}}
        env: {{HF_TOKEN: {VARIABLE}}}
        sweep: {{parameters: {{x: [1]}}}}
        """,
    )
    runyard.write("notes.txt", f"my token is {FLAG}")
    runyard.write(".env", "OTHER=unknown-to-runyard")
    ran = runyard("run", "job.yaml", code=1)
    resumed = runyard("resume", "s1", code=1)  # reads them from the job file again
    assert runyard("logs", "1").stdout.count(ARRIVED) == 2
    assert leaks(runyard, ran, resumed) == []
    assert not any(
        b"unknown-to-runyard" in path.read_bytes() for path in runyard.home.rglob("*") if path.is_file()
    )


def test_a_script_with_a_secret_in_it_is_stored_without_it_and_still_runs_as_submitted(runyard):
    script = 'API_KEY = "{}"\nprint("{}", API_KEY[::-1], API_KEY, open(".env").read())'
    runyard.write("train.py", script.format(FLAG + "23", "old"))
    runyard.write(".env", f"DB_PASSWORD={VARIABLE}")
    ran = runyard("run", "--", "python", "train.py")
    runyard.write("train.py", script.format(FLAG + "23", "new"))
    forked = runyard("fork", "1")
    assert ran.stdout.split()[:2] == forked.stdout.split()[:2] == ["old", (FLAG + "23")[::-1]]
    assert leaks(runyard, ran, forked) == []


@pytest.mark.parametrize(
    "holder",
    [
        ["train", "--api-key=made-up-1"],
        ["train", "wandb.api_key=made-up-1"],
        ["train", "--url", "https://me:made-up-1@example.org/x"],
        ["train", "--url", "https://example.org/x?a=1&access_token=made-up-1"],
        ["train", "--options", '{"password": "made-up-1"}'],
        ["curl", "-H", "Authorization: Bearer made-up-1-and-longer"],
        {"command": "DB_PASSWORD='made-up-1 x' train"},
        {"command": "train --password made-up-1 && echo made-up-1"},
        {"config": {"login": {"clientSecret": "made-up-1"}}},
        {"sweep": {"parameters": {"token": {"values": ["made-up-1", "made-up-2"]}}}},
        {"description": "uses hf_madeupmadeupmadeupmadeup00"},
        ["train", "--password", "made"],
    ],
)
def test_a_secret_is_found_wherever_it_sits_and_comes_back_whole(holder):
    secrets = Secrets()
    hidden = secrets.conceal(holder)
    assert "made" not in str(hidden)
    assert secrets.reveal(hidden) == holder


def test_what_only_looks_like_a_secret_is_left_alone():
    names = [
        "max_tokens",
        "tokenizer",
        "pad_token",
        "token_file",
        "sort_key",
        "num_tokens",
        "keyframe",
        "PWD",
    ]
    assert not any(map(is_secret_name, names))
    holder = [
        "train",
        "--use_auth_token",
        "True",
        "--token",
        "$HF_TOKEN",
        "--eos_token",
        "END",
        "--new_token",
        "<x>",
    ]
    assert Secrets().conceal(holder) == holder


def test_a_secret_split_between_two_writes_is_still_hidden(tmp_path):
    text = f"a {FLAG} b made-up c".encode()
    for cut in range(len(text)):
        log = JobLog(tmp_path / str(cut), Secrets({"KEY": FLAG}))
        log.write(text[:cut])
        log.write(text[cut:])
        log.close()
        assert (tmp_path / str(cut)).read_text() == "a <secret:KEY> b made-up c"
