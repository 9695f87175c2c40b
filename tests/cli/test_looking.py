"""`ls`, `table`, `diff`, `logs`, tags and notes, over one finished sweep."""

import csv
import io
import os
import pty
import shutil
import subprocess

import pytest

from support import Runyard, wait_until


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    driver = Runyard(folder, folder / "cache")
    driver.write(
        "train.sh",
        '[ "$1$2" != 23 ] || { echo loss=99; exit 1; }\necho "step=5 val_loss=$(( 10 / $1 + $2 ))"\n',
    )
    driver.write(
        "job.yaml", "command: sh train.sh {lr} {seed}\nsweep: {parameters: {lr: [1, 2], seed: [1, 2, 3]}}"
    )
    driver("run", "job.yaml", code=1)
    return driver


@pytest.fixture
def runyard(runyard, finished):
    shutil.copytree(finished.home, runyard.home)
    runyard.project = finished.project
    return runyard


def ids(runyard, *words):
    return [run["id"] for run in runyard.json("ls", *words)]


@pytest.mark.slow
def test_ls_sorts_and_filters(runyard):
    assert ids(runyard, "--sort", "val_loss") == [4, 5, 1, 2, 3, 6]
    assert ids(runyard, "--sort", "val_loss", "--reverse", "-n", "2") == [3, 2]
    assert ids(runyard, "--status", "failed") == [6]
    assert ids(runyard, "--where", "lr=1", "--where", "val_loss>=12") == [2, 3]
    assert ids(runyard, "2-3", "last", "--name", "*seed=3") == [3, 6]
    assert "Did you mean 'val_loss'?" in runyard.refuses("ls", "--sort", "val_los")
    assert "The last is 6" in runyard.refuses("show", "29")
    assert "matches 2 runs" in runyard.refuses("logs", "1-2")


@pytest.mark.slow
def test_tags_and_notes(runyard):
    runyard("tag", "1-2", "paper", "old")
    runyard("tag", "1", "old", "--remove")
    runyard("note", "1", "looks", "good")
    assert (ids(runyard, "--tag", "paper"), ids(runyard, "--tag", "old")) == ([1, 2], [2])
    assert runyard.json("show", "1")["notes"] == ["looks good"]


@pytest.mark.slow
def test_table_gives_mean_deviation_count_and_failed_seeds(runyard):
    markdown = runyard("table", "s1", "-m", "val_loss", "--digits", "2").stdout
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()[:4]]
    assert [cells[0], *cells[2:]] == [
        ["lr", "val_loss", "n", "failed"],
        ["1", "12.00 ± 1.00", "3", "0"],
        ["2", "6.50 ± 0.71", "2", "1 (seed 3)"],
    ]
    row = list(csv.DictReader(io.StringIO(runyard("table", "--format", "csv").stdout)))[1]
    assert (row["val_loss mean"], row["val_loss count"], row["failed seeds"], row["loss count"]) == (
        "6.5",
        "2",
        "seed 3",
        "0",
    )
    latex = runyard("table", "-m", "val_loss", "--format", "latex").stdout
    assert r"lr & val\_loss & n & failed \\" in latex and r"1 & 12 $\pm$ 1 & 3 & 0 \\" in latex


@pytest.mark.slow
def test_table_warns_when_a_row_mixes_more_than_seeds(runyard):
    assert "differ in lr" in runyard("table", "--by", "seed").stderr
    runyard("fork", "1")
    assert "more than once" in runyard("table").stderr


@pytest.mark.slow
def test_diff_shows_settings_code_data_and_results(runyard, tmp_path):
    assert runyard.json("diff", "1", "4") == {
        "settings": {"lr": [1, 2]},
        "code": {},
        "data": {},
        "environment": {},
        "results": {"val_loss": [11, 6]},
    }
    runyard.project = tmp_path / "project"
    runyard.write(".gitignore", "*.txt")
    for word, cpus in (("one", 0.5), ("two", 1)):
        runyard.write("t.sh", f"echo {word}\n")
        runyard.write("data.txt", word * 500_000)
        runyard("run", f"resources.cpus={cpus}", "inputs=data.txt", "--", "sh", "t.sh", "data.txt")
    found = runyard.json("diff", "7", "8")
    assert [list(found[section]) for section in ("settings", "code", "data")] == [
        ["resources.cpus"],
        ["t.sh"],
        ["data.txt"],
    ]
    assert "-echo one\n+echo two" in runyard("diff", "7", "8").stdout


def test_a_damaged_run_spoils_only_its_own_row(runyard):
    (runyard.home / "2/run.json").write_text('{"format": 1, "id"')
    with (runyard.home / "1/attempt-1/metrics-scraped.jsonl").open("a") as file:
        file.write('{"step": 6, "val_lo')
    assert "2/run.json is damaged" in runyard("ls").stderr
    assert ids(runyard) == [1, 3, 4, 5, 6]
    assert runyard.json("metrics", "1") == [{"step": 5, "val_loss": 11}]
    runyard("rm", "2")


@pytest.mark.slow
def test_logs_follow_to_the_end(runyard, tmp_path):
    runyard(
        "run", "-d", "--", "sh", "-c", f"echo one; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo two"
    )
    follower = runyard.start("logs", "-f", "last")
    assert follower.stdout.readline() == "one\n"
    (tmp_path / "go").touch()
    assert follower.communicate()[0] == "two\n"
    assert runyard("logs", "last", "-n", "1").stdout == "two\n"


@pytest.mark.slow
def test_bash_completes_commands_runs_and_examples(runyard):
    def completions(*words):
        script = f'eval "$(runyard completion bash)"; COMP_WORDS=(runyard {" ".join(words)})'
        script += f"; COMP_CWORD={len(words)}"
        script += '; _runyard_completion runyard; echo "${COMPREPLY[@]}"'
        return subprocess.run(
            ["bash", "-c", script], env=runyard.env, capture_output=True, text=True
        ).stdout.split()

    assert completions("res") == ["resume", "restore"]
    assert completions("show", "s") == ["s1"]
    assert "gpt2-tiny" in completions("run", "gpt2-t")


@pytest.mark.slow
def test_a_terminal_gets_a_live_display(runyard, tmp_path):
    (tmp_path / "book.txt").write_text("to be or not to be\n" * 200)
    terminal, side = pty.openpty()
    sizes = [
        "model.layers=1",
        "model.width=16",
        "train.batch_size=2",
        "train.steps=1000000",
        "resources.cpus=1",
    ]
    launcher = runyard.start(
        "run",
        "gpt2-tiny",
        f"data.train={tmp_path}/book.txt",
        *sizes,
        stdout=side,
        stderr=side,
        env={"TERM": "xterm", "COLUMNS": "150"},
    )
    os.close(side)
    screen = bytearray()
    wait_until(lambda: screen.extend(os.read(terminal, 4096)) or b" left" in screen)
    launcher.terminate()
    assert all(part in screen for part in (b"/1,000,000", b"loss ", b"tokens/s", b"\x1b[2K"))
    assert launcher.wait() == 143
    os.close(terminal)
