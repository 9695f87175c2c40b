"""Every secret here is made up."""

import base64
import hashlib
import subprocess

import pytest

from runyard.launch.job.process import JobLog
from runyard.spec.secret_files import redact
from runyard.spec.secrets import Secrets, is_secret_name

FLAG, VARIABLE = "made-up-flag-value-1", "made-up-variable-value-2"
GENERATED = "madeup0123456789"
# Shows what arrived without printing it, then prints it as a careless script would.
SCRIPT = """
    import hashlib, os, sys
    got = [sys.argv[sys.argv.index("--hub_token") + 1], os.environ["HF_TOKEN"]]
    print(hashlib.sha256(" ".join(got).encode()).hexdigest())
    sys.exit(f"could not log in with {got}")
"""
ARRIVED = hashlib.sha256(f"{FLAG} {VARIABLE}".encode()).hexdigest()


def is_private_code(runyard, path):
    is_code = {"files", "work", "tree"} & set(path.relative_to(runyard.home).parts)
    return is_code and not path.stat().st_mode & 0o077


def leaks(runyard, *outputs):
    stored = {
        str(path): path.read_bytes().decode(errors="replace")
        for path in runyard.home.rglob("*")
        if path.is_file() and not is_private_code(runyard, path)
    }
    texts = {**stored, **{str(output.args): output.stdout + output.stderr for output in outputs}}
    return [
        place
        for place, text in texts.items()
        if any(secret in text for secret in (FLAG, VARIABLE, GENERATED))
    ]


@pytest.mark.slow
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


@pytest.mark.slow
def test_secrets_in_files_stay_out_of_records_and_patches(runyard):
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


@pytest.mark.slow
def test_a_script_with_a_secret_in_it_is_stored_privately_and_runs_as_submitted(runyard):
    script = 'API_KEY = "{}"\nprint("{}", API_KEY[::-1], API_KEY, open(".env").read())'
    runyard.write("train.py", script.format(GENERATED, "old"))
    runyard.write(".env", f"DB_PASSWORD={VARIABLE}")
    ran = runyard("run", "--", "python", "train.py")
    runyard.write("train.py", script.format(GENERATED, "new"))
    forked = runyard("fork", "1")
    assert ran.stdout.split()[:2] == forked.stdout.split()[:2] == ["old", GENERATED[::-1]]
    assert leaks(runyard, ran, forked) == []
    runyard.write("train.py", "")
    assert GENERATED[::-1] in runyard("fork", "1").stdout


@pytest.mark.slow
def test_a_script_may_hold_a_secret_and_text_that_looks_like_a_marker(runyard):
    runyard.write("train.py", f'API_KEY = "{GENERATED}"\nprint("<secret:OTHER>")')
    assert runyard("run", "--", "python", "train.py").stdout == "<secret:OTHER>\n"


@pytest.mark.parametrize(
    "line",
    [
        'wandb.login(key="{}")',
        'api_key: str = "{}"',
        'os.environ.setdefault("WANDB_API_KEY", "{}")',
        r'"os.environ[\"HF_TOKEN\"] = \"a.{}.b\"\n",',
        "hub_token: {}",
    ],
)
def test_secrets_in_source_code(line):
    assert GENERATED not in redact(line.format(GENERATED), Secrets())


def test_ordinary_source_code_is_stored_as_it_is(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "training")
    code = 'eval_token = "checkpoint_2024"\ntoken = previous_token\nmode = "training"\n'
    assert redact(code, Secrets.from_environment()) == code


@pytest.mark.slow
@pytest.mark.parametrize("place", [[], ["--in-place"]])
def test_what_secret_files_hold_stays_out_of_the_log(runyard, place):
    runyard.write(".env", f"DB_PASSWORD='made&up 1'\nMISTRAL_KEY=a.{GENERATED}.b\nMODE=training\n")
    runyard.write(".netrc", "machine example.org login me password made-up-2\n")
    printed = runyard("run", *place, "--", "cat", ".env", ".netrc").stdout
    assert "made" not in printed and "MODE=training" in printed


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
        {"description": "uses hf_" + "madeQxLkTzWpRvNbYcHgJfDsAeUiOoKmZt"},
        ["train", "--password", "made"],
        ["train", "--url", "https://me:made@example.org/x"],
        ["train", "--user", "admin:made"],
        {"command": "curl -s -u admin:made-up-1 https://example.org"},
        ["wandb", "login", "--relogin", GENERATED * 2],
        ["train", "--gemini_key", GENERATED],
        ["train", "--db-pass", GENERATED],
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
        "RUNYARD_NOT_SECRET",
    ]
    assert not any(is_secret_name(name, "some-text-1") for name in names)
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
    holder += ["--pool_token", "average", "--total_token", "5000000", "--secret_bits", "100000"]
    assert Secrets().conceal(holder) == holder


def test_a_signed_link_is_not_logged(tmp_path):
    log = JobLog(tmp_path / "log", Secrets())
    logged = log.write(f"get https://example.org/a?X-Amz-Signature={'0a1b' * 16}&sig=1 loss=1\n".encode())
    log.close()
    assert logged == b"get https://example.org/a?X-Amz-Signature=<secret:CREDENTIAL>&sig=1 loss=1\n"


def test_a_secret_split_between_two_writes_is_still_hidden(tmp_path):
    text = f"a {FLAG} b made-up c".encode()
    for cut in range(len(text)):
        log = JobLog(tmp_path / str(cut), Secrets({"KEY": FLAG}))
        log.write(text[:cut])
        log.write(text[cut:])
        log.close()
        assert (tmp_path / str(cut)).read_text() == "a <secret:KEY> b made-up c"


@pytest.mark.parametrize(
    "line",
    [
        'password = args.password2\nsecret: V1Secret,\nPASSWORD_ENV = "DB_PASSWORD"',
        'password = "your-password-1"\nurl = "https://user:password@example.org"',
        'vocabulary = {"password": 102345, "secret": 203456}',
        'sort_key = "efficientnetb0"\nkey = f"{name}_0123456789ab"',
        f"cache_key={'a3f5b2c19d8e7f60' * 2} {{'__key__': '{'8f14e45fceea467f' * 2}'}}",
        "docker run --user 1000:1000 image",
        "wget https://example.org/a.zip?alt=media&token=46d5e637-3411-4188-bc44-5809b5bfb5f4",
    ],
)
def test_code_that_only_speaks_of_secrets_is_no_alarm(line):
    assert redact(line, Secrets()) == line


def test_a_password_that_is_a_word_is_hidden_alone_wherever_the_output_is_cut(tmp_path):
    text = b"training_loss=1 pretraining training password=training"
    for cut in range(len(text)):
        log = JobLog(tmp_path / str(cut), Secrets({"P": "training"}))
        measured = b""
        for piece in (text[:cut], text[cut:]):
            log.write(piece)
            measured += log.for_metrics(piece)
        assert measured + log.flush() == b"training_loss=1 pretraining training password=<secret:P>"
        log.close()
        assert (
            tmp_path / str(cut)
        ).read_text() == "training_loss=1 pretraining <secret:P> password=<secret:P>"


@pytest.mark.slow
def test_an_unknown_token_or_key_is_never_logged_wherever_the_output_is_cut(tmp_path):
    token = "hf_" + "madeQxLkTzWpRvNbYcHgJfDsAeUiOoKmZt"
    lines = [base64.b64encode(hashlib.sha384(bytes([number])).digest()).decode() for number in range(4)]
    key = "\n".join(["-----BEGIN RSA PRIVATE" + " KEY-----", *lines, "-----END RSA PRIVATE" + " KEY-----"])
    text = b"\xff loss=0.25 " + f"é {token}\n{key}\nstep=7".encode()
    for cut in range(len(text)):
        log = JobLog(path := tmp_path / str(cut), Secrets())
        logged = log.write(text[:cut]) + log.write(text[cut:])
        log.close()
        assert logged == path.read_bytes()
        assert logged.startswith(b"\xff loss=0.25 \xc3\xa9 ") and logged.endswith(b"\nstep=7")
        assert not any(part.encode() in logged for part in (token[:16], token[-8:], *lines)), cut
