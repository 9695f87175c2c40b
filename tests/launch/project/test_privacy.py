"""Who can read what is stored, and what stops before it leaves. Every secret here is made up."""

import os
import struct
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from runyard.launch.job import secret_search
from runyard.spec.secrets import Secrets
from runyard.store.run import Run

pytestmark = pytest.mark.slow

PASSWORD, KEY = "Tr0ub4dor&3x", "15bbe6da49ed8903c628ba578c86" + "0a1b2c3d4e5f"
WEBHOOK = "https://hooks.slack.com/services/" + "T0MADEUP1/B0MADEUP234/q8Zr2LkP0xWv7TnB4cYd1HgM"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def holding(top, text):
    return [path for path in top.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def open_to_others(top, text):
    """The files with `text` that are guarded neither by their own mode nor by a folder below `top`."""

    def is_open(path):
        folders = [folder for folder in path.parents if top in folder.parents]
        return path.stat().st_mode & 0o044 and all(folder.stat().st_mode & 0o011 for folder in folders)

    return list(filter(is_open, holding(top, text)))


def commit_all(runyard):
    author = ["-c", "user.name=T", "-c", "user.email=t@example.org"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
        subprocess.run(["git", *arguments], cwd=runyard.project, check=True, capture_output=True)


def test_a_fork_runs_the_recorded_code_whatever_dotenv_says_now(runyard):
    runyard.write("t.py", "print('efficientnetb0')")
    runyard.write(".env", "MODEL=efficientnetb0")
    assert runyard("run", "--", "python", "t.py").stdout == "efficientnetb0\n"
    runyard.write(".env", "MODEL=efficientnetb7")
    assert runyard("fork", "1").stdout == "efficientnetb0\n"
    runyard("pack", "2")


def test_a_password_that_is_a_word_changes_no_metric_or_command(runyard):
    runyard.write("training.py", "print('step=123456 training_loss=1 acc=0.123456')\nprint('as', 'training')")
    env = {"DB_PASSWORD": "training", "PIN_PASSWORD": "123456"}
    ran = runyard("run", "--", "python", "training.py", "--mode", "training", env=env)
    assert "training_loss=1 acc=0.123456\nas <secret:DB_PASSWORD>" in ran.stdout
    shown = runyard.json("show", "1")
    assert shown["config"] == {"mode": "training"}
    assert {"training_loss": 1, "acc": 0.123456, "step": 123456}.items() <= shown["metrics"].items()


def test_private_files_and_folders_stay_private_in_the_home_the_patch_and_a_pack(runyard):
    for name in ("t.py", "own.txt", "closed/inner.txt"):
        runyard.write(name, "")
    commit_all(runyard)
    runyard.write("t.py", "# for all\nopen('own.txt'), open('closed/inner.txt')")
    runyard.write("own.txt", "by its mode")
    runyard.write("closed/inner.txt", "by its folder")
    (runyard.project / "own.txt").chmod(0o600)
    (runyard.project / "closed").chmod(0o700)
    runyard.project.chmod(0o755)
    runyard("run", "--", "python", "t.py")
    for text in ("by its mode", "by its folder"):
        assert holding(runyard.home, text) and not open_to_others(runyard.home, text)
    assert any(path.suffix == ".patch" for path in open_to_others(runyard.home, "# for all"))
    runyard("pack", "1", "-o", "run.tar")
    assert (runyard.project / "run.tar").stat().st_mode & 0o777 == 0o600


def test_a_project_below_a_private_folder_leaves_nothing_open_in_a_home_elsewhere(runyard, tmp_path_factory):
    home = tmp_path_factory.mktemp("elsewhere")
    env = {"RUNYARD_HOME": str(home)}
    runyard.write("job.yaml", "command: echo unpublished {x}\nsweep: {parameters: {x: [1]}}")
    runyard.project.chmod(0o700)
    runyard("run", "job.yaml", env=env)
    runyard("report", "1", "-o", str(home / "report.html"), env=env)
    assert len(holding(home, "unpublished")) > 4 and not open_to_others(home, "unpublished")


def test_a_home_folder_and_hidden_files_are_not_code(runyard):
    kept_out = [".bash_history", ".pgpass", ".kube/config", ".gnupg/ring", "letters/a.txt", "diary.txt"]
    for name in [*kept_out, "study/.notes"]:
        runyard.write(name, "personal matter")
    runyard.write("study/t.py", "import helper; print(len(open('letters/a.txt').read()))")
    runyard.write("study/helper.py", "# recorded")
    env = {"HOME": str(runyard.project)}
    assert int(runyard("run", "--", "python", "study/t.py", env=env).stdout) >= len("personal matter")
    runyard("pack", "1", "-o", "run.tar", env=env)
    assert not holding(runyard.home, "personal matter")
    packed = (runyard.project / "run.tar").read_bytes()
    assert b"personal matter" not in packed and b"# recorded" in packed


@pytest.mark.parametrize(
    ("line", "secret"),
    [(f'DB_PASSWORD = "{PASSWORD}"', PASSWORD), (f'post("{WEBHOOK}")', WEBHOOK), (f"wandb login {KEY}", KEY)],
    ids=["password", "webhook", "login"],
)
def test_a_secret_in_source_is_in_no_log_or_open_file_and_stops_a_pack(runyard, line, secret):
    runyard.write("t.sh", "")
    commit_all(runyard)
    runyard.write("t.sh", f'# {line}\ncat t.sh | tee "$RUNYARD_OUTPUT/copy.txt" copy.txt')
    runyard.project.chmod(0o755)
    assert secret not in runyard("run", "--", "sh", "t.sh").stdout
    places = {path.relative_to(runyard.home).parts[1] for path in holding(runyard.home, secret)}
    assert "output" in places and places <= {"files", "output", "work", "tree"}
    assert not open_to_others(runyard.home, secret)
    assert "t.sh:1" in runyard.refuses("pack", "1", "-o", "run.tar")
    assert not list(runyard.project.glob("*run.tar*"))


def test_a_secret_in_a_script_that_runs_in_place_is_not_logged(runyard):
    runyard.write("t.sh", f"# wandb login {KEY}\ncat t.sh")
    assert "wandb login <secret:" in runyard("run", "--in-place", "--", "sh", "t.sh").stdout
    assert not holding(runyard.home / "1", KEY) and not open_to_others(runyard.home, KEY)


def test_a_login_on_the_command_line_that_the_job_saves_stops_a_pack_until_it_is_gone(runyard):
    runyard.write("t.py", "import sys; print(sys.argv[2]); open('args.txt', 'w').write(sys.argv[2])")
    runyard("run", "--", "python", "t.py", "--user", "admin:pw")
    assert {path.name for path in holding(runyard.home, "admin:pw")} == {"args.txt"}
    assert not open_to_others(runyard.home, "admin:pw")
    assert "args.txt" in runyard.refuses("pack", "1")
    holding(runyard.home, "admin:pw")[0].write_text("")
    runyard("pack", "1")


@pytest.fixture
def open_home(runyard):
    """Others cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        (Path(folder) / "project").mkdir()
        runyard.env["RUNYARD_HOME"] = f"{folder}/runs"
        yield Path(folder)


def test_a_secret_that_a_job_wrote_is_closed_though_its_supervisor_is_killed(runyard, open_home):
    line = 'echo "$API_KEY" | tee key > "$RUNYARD_OUTPUT/key"; echo harmless > "$RUNYARD_OUTPUT/result"'
    for name, last in (("ends", "true"), ("killed", 'kill -9 "$RUNYARD_SUPERVISOR"')):
        (open_home / f"project/{name}.yaml").write_text(f"command: |\n  {line}; {last}")
    runyard("run", open_home / "project/ends.yaml", env={"API_KEY": KEY})
    runyard("run", open_home / "project/killed.yaml", env={"API_KEY": KEY}, code=1)
    assert len(holding(open_home, KEY)) == 4 and not open_to_others(open_home, KEY)
    assert open_home / "runs/1/output/result" in open_to_others(open_home, "harmless")
    assert "Set the variable API_KEY" in runyard.refuses("pack", "2")


def test_a_token_that_a_job_read_elsewhere_is_in_no_log_or_open_file(runyard, open_home, tmp_path):
    (tmp_path / "outside").write_text(f"{WEBHOOK}\n")
    logged = 'until grep -q secret: "$RUNYARD_ATTEMPT/log.txt"; do sleep 0.1; done'
    lines = {
        "killed": f'cat {tmp_path}/outside; {logged}; kill -9 "$RUNYARD_SUPERVISOR"',
        "ends": f"tee copy.txt < {tmp_path}/outside; echo harmless | tee result.txt",
    }
    for name, line in lines.items():
        (open_home / f"project/{name}.yaml").write_text(f"command: |\n  {line}")
        runyard("run", open_home / f"project/{name}.yaml", code=int(name == "killed"))
    assert {path.name for path in holding(open_home, WEBHOOK)} == {"copy.txt"}
    assert not open_to_others(open_home, WEBHOOK)
    assert {"log.txt", "result.txt"} <= {path.name for path in open_to_others(open_home, "harmless")}


@pytest.mark.parametrize("finisher", [["gc"], ["resume", "1"]], ids=["gc", "resume"])
def test_an_unknown_token_is_closed_after_a_kill_and_the_rest_opens_once_searched(
    runyard, open_home, tmp_path, finisher
):
    line = f'echo {WEBHOOK[::-1]} | rev | tee key > "$RUNYARD_OUTPUT/key"; echo sselmrah | rev > result'
    (open_home / "project/job.yaml").write_text(
        f'command: |\n  [ -e {tmp_path}/again ] && exit\n  {line}; kill -9 "$RUNYARD_SUPERVISOR"'
    )
    runyard("run", open_home / "project/job.yaml", code=1)
    assert len(holding(open_home, WEBHOOK)) == 2 and not open_to_others(open_home, WEBHOOK)
    assert not open_to_others(open_home, "harmless")
    (tmp_path / "again").touch()
    runyard(*finisher)
    assert open_to_others(open_home, "harmless") and not open_to_others(open_home, WEBHOOK)


def test_a_home_that_is_shared_by_an_acl_alone_is_searched_too(runyard, open_home):
    entries = [(0x01, 7, -1), (0x02, 5, 61002), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1)]  # u:61002:rx
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(open_home, "system.posix_acl_access", acl)
    line = f"echo {WEBHOOK[::-1]} | rev > key; echo sselmrah | rev > result"
    (open_home / "project/job.yaml").write_text(f"command: {line}")
    runyard("run", open_home / "project/job.yaml")
    assert holding(open_home, WEBHOOK) and not open_to_others(open_home, WEBHOOK)
    assert open_to_others(open_home, "harmless")


def test_a_killed_jobs_files_open_only_for_who_knows_its_secret(runyard, open_home):
    line = 'echo "$API_KEY" > key; echo sselmrah | rev > result; kill -9 "$RUNYARD_SUPERVISOR"'
    (open_home / "project/job.yaml").write_text(f"command: |\n  {line}")
    runyard("run", open_home / "project/job.yaml", env={"API_KEY": KEY}, code=1)
    assert "Set API_KEY" in runyard("gc").stderr and not open_to_others(open_home, "harmless")
    runyard("fork", "1", "--with-files", "command=true")
    runyard("gc", env={"API_KEY": KEY})
    assert open_to_others(open_home, "harmless")
    assert len(holding(open_home, KEY)) == 2 and not open_to_others(open_home, KEY)


def test_a_copy_that_a_job_makes_of_a_private_file_is_private(runyard, open_home):
    for name in ("project/recorded.txt", "named.txt"):
        (open_home / name).write_text(f"confidential, of {name}")
        (open_home / name).chmod(0o600)
    line = f"cat rec* > a; cat {open_home}/named.txt | gzip > b; cat b | gunzip > c; echo sselmrah | rev > d"
    (open_home / "project/job.yaml").write_text(f"command: {line}")
    runyard("run", open_home / "project/job.yaml")
    assert {"a", "c"} <= {path.name for path in holding(open_home, "confidential")}
    opened = {path.name for path in open_to_others(open_home, "")}
    assert opened & set("abcd") == {"d"}


def test_a_job_that_archives_its_project_with_dotenv_stops_a_pack(runyard, open_home):
    (open_home / "project/.env").write_text(f"DB_PASSWORD={PASSWORD}")
    (open_home / "project/job.yaml").write_text("command: tar czhf $RUNYARD_OUTPUT/code.tgz .")
    runyard("run", open_home / "project/job.yaml")
    assert not (open_home / "runs/1/output/code.tgz").stat().st_mode & 0o077
    assert "code.tgz (./.env:1)" in runyard.refuses("pack", "1")


def test_a_secret_at_the_end_of_a_large_file_closes_it_and_stops_a_pack(runyard, open_home):
    line = 'truncate -s 40M large.pt clean.pt; echo "$API_KEY" >> large.pt'
    (open_home / "project/job.yaml").write_text(f"command: {line}")
    runyard("run", open_home / "project/job.yaml", env={"API_KEY": KEY})
    assert holding(open_home, KEY) and not open_to_others(open_home, KEY)
    assert "clean.pt" in {path.name for path in open_to_others(open_home, "")}
    assert "large.pt" in runyard.refuses("pack", "1")


def test_files_that_were_never_searched_are_closed_and_packed_only_by_who_knows_the_secret(
    runyard, open_home, monkeypatch
):
    (open_home / "project/job.yaml").write_text("command: echo harmless > $RUNYARD_OUTPUT/result")
    runyard("run", open_home / "project/job.yaml")
    run, said = Run(open_home / "runs/1"), []
    monkeypatch.setattr(secret_search, "SECONDS", 0)
    search = secret_search.SecretSearch(run.latest(), Secrets({"API_KEY": KEY}))
    search.begin()
    (run.output_dir / "weights").write_text(KEY)
    search.finish(said.append)
    assert "no time to search 2 files" in said[0] and not open_to_others(open_home, KEY)
    assert "Set the variable API_KEY" in runyard.refuses("pack", "1")
    assert "weights" in runyard.refuses("pack", "1", env={"API_KEY": KEY})
    (run.output_dir / "weights").unlink()
    runyard("pack", "1", "-o", "known.tar", env={"API_KEY": KEY})
    runyard("pack", "1", "-o", "vouched.tar", env={"RUNYARD_NOT_SECRET": "API_KEY"})


def test_closing_a_hard_link_leaves_its_original_as_it_was(runyard, open_home):
    (original := open_home / "data.txt").write_text(f"api_key = '{KEY}'")
    (open_home / "project/job.yaml").write_text(f"command: ln {original} $RUNYARD_OUTPUT/")
    runyard("run", open_home / "project/job.yaml", env={"OTHER_API_KEY": KEY[::-1]})
    assert holding(open_home / "runs", KEY) and open_to_others(open_home, KEY) == [original]


def test_a_secret_in_a_shell_line_is_not_among_the_shells_arguments(runyard):
    line = f"API_KEY={KEY} printenv API_KEY > given; cat /proc/$$/cmdline > listed; false; touch never"
    runyard.write("job.yaml", f"command: {line}")
    runyard("run", "job.yaml", code=1)
    written = {file["path"]: Path(file["location"]).read_text() for file in runyard.json("files", "1")}
    assert written.keys() == {"given", "listed"} and KEY in written["given"] and KEY not in written["listed"]
    assert "secret" in runyard.refuses("tag", "1", f"api_key={KEY}")


def test_gc_frees_the_memory_of_searched_files(runyard):
    runyard.write("t.sh", "true")
    runyard("run", "--", "sh", "t.sh", env={"RUNYARD_CACHE": str(cache := runyard.project.parent / "own")})
    (mine := cache / "searched" / KEY[:32]).touch()
    assert len(list(mine.parent.iterdir())) == 2
    runyard("gc", env={"RUNYARD_CACHE": str(cache)})
    assert list(mine.parent.iterdir()) == [mine]


def test_a_false_alarm_is_passed_by_naming_the_file(runyard):
    runyard.write("tests/fixture.py", f'PASSWORD = "{PASSWORD}"')
    runyard("run", "--", "true")
    assert "RUNYARD_NOT_SECRET=fixture.py" in runyard.refuses("pack", "1")
    runyard("pack", "1", "-o", "run.tar", env={"RUNYARD_NOT_SECRET": "other.py, tests/*"})
    assert tarfile.is_tarfile(runyard.project / "run.tar")


def test_a_report_stops_at_a_secret_in_a_sample(runyard):
    runyard("run", "--", "true")
    sample = runyard.home / "1/attempt-1/samples/step-00000001-text.txt"
    sample.parent.mkdir(parents=True)
    sample.write_text(f"my password = '{PASSWORD}'")
    assert "text.txt" in runyard.refuses("report", "1", "-o", "report.html")
    assert not (runyard.project / "report.html").exists()


def test_a_dotenv_in_utf_16_is_read(runyard):
    runyard.write("t.py", "print(open('.env', encoding='utf-16').read())")
    (runyard.project / ".env").write_text(f"DB_PASSWORD={PASSWORD}\r\n", encoding="utf-16")
    assert runyard("run", "--", "python", "t.py").stdout.split() == ["DB_PASSWORD=<secret:DB_PASSWORD>"]


def test_a_damaged_snapshot_is_repaired_from_the_project_or_else_refused(runyard):
    def damage(pattern):
        for path in (runyard.home / "snapshots").glob(pattern):
            path.chmod(0o644)
            path.write_bytes(b"")

    runyard.write("t.py", "print('ran')")
    runyard("run", "--", "python", "t.py")
    damage("files/*/*")
    damage("*.json")
    assert runyard("run", "--", "python", "t.py").stdout == "ran\n"
    damage("files/*/*")
    assert runyard("fork", "1").stdout == "ran\n"
    damage("files/*/*")
    runyard.write("t.py", "print('other')")
    assert "t.py is damaged" in runyard.refuses("fork", "1")
    assert "t.py is damaged" in runyard.refuses("pack", "1")
