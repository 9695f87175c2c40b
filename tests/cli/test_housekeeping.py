import io
import shutil
import subprocess
import tarfile

import pytest

from support import Runyard

TINY = [
    "gpt2-tiny",
    "data.train=book.txt",
    "model.layers=1",
    "model.width=16",
    "train.batch_size=2",
    "resources.cpus=1",
]


@pytest.fixture
def colleague(tmp_path):
    driver = Runyard(tmp_path / "elsewhere", tmp_path / "elsewhere/cache")
    yield driver
    driver.close()


@pytest.mark.slow
def test_rm_refuses_live_runs_follows_no_links_and_frees_no_number(runyard, tmp_path):
    precious = tmp_path / "precious"
    precious.mkdir()
    (precious / "file").write_text("keep")
    runyard("run", "--", "sh", "-c", f'ln -s {precious} "$RUNYARD_OUTPUT/link"; ln -s {precious}/file .')
    runyard("run", "-d", "--", "sleep", "600")
    assert "runyard cancel 2" in runyard.refuses("rm", "1-2")
    runyard("cancel", "2")
    runyard("rm", "1-2")
    assert runyard.run_folders() == [] and (precious / "file").read_text() == "keep"
    assert runyard.json("run", "--", "true")[0]["id"] == 3


@pytest.mark.slow
def test_rm_spares_what_is_mounted_in_a_run_and_what_was_added_to_it(runyard, tmp_path):
    precious = runyard.write("../sets/a.txt", "keep")
    runyard("run", "--", "mkdir", "sets")
    (notebook := runyard.home / "1/analysis.ipynb").write_text("{}")
    assert "analysis.ipynb was put there" in runyard.refuses("rm", "1")
    notebook.unlink()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount --bind "$0" "$1" && shift && "$@"']
    mounted += [precious.parent, runyard.home / "1/work/project/sets"]
    if not shutil.which("unshare") or subprocess.call([*mounted, "true"]):
        pytest.skip("needs a mount namespace")
    plain = runyard.command
    runyard.command = lambda *arguments: [*mounted, *plain(*arguments)]
    assert "something is mounted" in runyard.refuses("rm", "1", "--force")
    assert precious.read_text() == "keep"


@pytest.mark.slow
def test_a_pack_keeps_absolute_links_within_a_run_and_names_the_others(runyard, colleague, tmp_path):
    runyard("run", "--", "sh", "-c", f'echo 1 > a.pt; ln -s "$PWD/a.pt" last.pt; ln -s {tmp_path} away')
    assert "are not packed: away" in runyard("pack", "1", "-o", tmp_path / "run.tar").stderr
    shutil.rmtree(runyard.home)
    colleague("import", tmp_path / "run.tar")
    assert (colleague.home / "1/work/project/last.pt").read_text() == "1\n"


@pytest.mark.slow
def test_a_damaged_snapshot_or_sweep_holds_up_neither_gc_nor_rm(runyard):
    runyard.write("t.sh", "true")
    runyard("run", "--sweep", "x=1", "--", "sh", "t.sh", "x=0")
    for path in [*runyard.home.glob("snapshots/*.json"), *runyard.home.glob("sweeps/1/*.json")]:
        path.unlink()
        path.write_text("{")
    assert "is damaged" in runyard("gc").stderr
    assert (runyard.home / "1/work/project/t.sh").exists()
    runyard("rm", "1")


@pytest.mark.slow
def test_rm_of_a_sweep_spares_the_trials_that_another_has(runyard):
    for values in ("x=1", "x=1,2", "x=1,2,3"):
        runyard("run", "inputs=[]", "--sweep", values, "--", "true", "x=0")
    runyard("rm", "s1", "s3")
    assert [run["id"] for run in runyard.json("ls")] == [1, 2]
    runyard("rm", "s2")
    assert runyard.run_folders() == []


@pytest.mark.slow
def test_rm_refuses_a_run_whose_file_another_reads(runyard):
    runyard("run", "--", "sh", "-c", "touch $RUNYARD_OUTPUT/w.pt", "init=none")
    runyard("fork", "1", f"init={runyard.home}/1/output/w.pt")
    assert "run 2 reads run 1's files" in runyard.refuses("rm", "1")
    runyard("rm", "1", "--force")


@pytest.mark.slow
def test_gc_frees_what_it_showed_and_keeps_what_matters(runyard, tmp_path):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    runyard("run", *TINY, "train.steps=4", "train.checkpoint_every=1", "train.keep_checkpoints=9")
    runyard.write("t.sh", "echo result > made.txt")
    runyard("run", "--", "sh", "t.sh")
    runyard.write("t.sh", "echo only in a removed run")
    runyard("run", "--", "sh", "t.sh")
    runyard("rm", "3")
    (tmp_path / "cache/not-runyards").write_text("keep")

    def sizes():
        return {
            path: path.stat().st_size
            for folder in (runyard.home, tmp_path / "cache")
            for path in folder.rglob("*")
            if path.is_file()
        }

    before, history = sizes(), runyard.json("metrics", "1")
    shown = runyard.json("gc", "--dry-run")
    assert sizes() == before
    assert {item["kind"] for item in shown} == {"checkpoints", "code copies", "snapshots", "caches"}
    assert runyard.json("gc") == shown
    assert sum(before.values()) - sum(sizes().values()) == sum(item["bytes"] for item in shown)
    assert runyard.json("metrics", "1") == history
    assert runyard.json("show", "1")["checkpoints"][-1] == 4
    assert (runyard.home / "2/work/project/made.txt").exists() and (tmp_path / "cache/not-runyards").exists()
    runyard("fork", "2")
    runyard("resume", "1", "train.steps=5")


@pytest.mark.slow
def test_a_packed_command_resumes_elsewhere_with_its_code_files_and_needs(runyard, colleague, tmp_path):
    runyard.write("t.sh", '[ -e half ] || { touch half; exit 1; }; cat "$RUNYARD_NEED_FIRST/x" .data')
    runyard.write(".gitignore", ".data")
    runyard.write(".data", "mine")
    runyard.write(
        "job.yaml",
        """
        jobs:
        - {name: first, command: 'echo x > $RUNYARD_OUTPUT/x'}
        - {name: second, command: sh t.sh, needs: first, resume: true}
        """,
    )
    runyard("run", "job.yaml", code=1)
    runyard("pack", "second", "-o", tmp_path / "run.tar.gz")
    shutil.rmtree(runyard.project)
    shutil.rmtree(runyard.home)
    colleague("run", "--", "true")
    assert colleague("import", tmp_path / "run.tar.gz").stdout == "2\n3\n"
    colleague.write(".data", "theirs")
    assert colleague("resume", "3").stdout.endswith("x\ntheirs")


@pytest.mark.slow
def test_a_packed_sweep_is_shown_ranked_finished_and_enlarged_elsewhere(runyard, colleague, tmp_path):
    runyard.write("t.sh", '[ "$1" != 2 ] || [ -n "$MENDED" ] || exit 1; echo "step=1 loss=$1"')
    runyard.write("job.yaml", "{command: 'sh t.sh {x}', sweep: {metric: loss, parameters: {x: [3, 2]}}}")
    runyard("run", "job.yaml", code=1)
    runyard("pack", "s1", "-o", tmp_path / "sweep.tar")
    shutil.rmtree(runyard.project)
    colleague("run", "--sweep", "y=1", "--", "true", "y=0")
    assert "as s2" in colleague("import", tmp_path / "sweep.tar").stderr
    colleague("resume", "s2", "--sweep", "x=5", env={"MENDED": "1"})
    trials = colleague.json("show", "s2")
    assert [(run["id"], run["sweep"], run["metrics"]["loss"]) for run in trials] == [
        (2, "s2", 3),
        (3, "s2", 2),
        (4, "s2", 5),
    ]
    ranking = colleague("show", "s2").stdout.splitlines()
    assert [line.split()[-1] for line in ranking[-3:]] == ["3", "2", "4"]


@pytest.mark.slow
def test_trials_added_to_an_imported_sweep_read_its_packed_data(runyard, colleague, tmp_path):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    runyard("run", *TINY, "train.steps=1", "--sweep", "train.seed=1")
    runyard("pack", "s1", tmp_path / "sweep.tar", "--with-data")
    shutil.rmtree(runyard.project)
    colleague("import", tmp_path / "sweep.tar")
    colleague("resume", "s1", "--sweep", "train.seed=2")
    assert [run["status"] for run in colleague.json("show", "s1")] == ["done", "done"]


@pytest.mark.slow
def test_a_packed_recipe_continues_elsewhere_to_the_same_bits(runyard, colleague, tmp_path):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    runyard("run", *TINY, "train.steps=3", "optim.schedule=constant")
    runyard("pack", "1", tmp_path / "run.tar", "--with-data")
    runyard("resume", "1", "train.steps=6")
    (runyard.project / "book.txt").unlink()
    colleague("import", tmp_path / "run.tar")
    colleague("resume", "1", "train.steps=6")
    ours, theirs = (
        next(driver.home.glob("1/*/checkpoints/step-*6/model.safetensors")) for driver in (runyard, colleague)
    )
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut off", "altered", "escaping", "not a pack"])
def test_a_bad_pack_adds_nothing(runyard, colleague, tmp_path, fault):
    runyard("run", "--", "echo", "some words")
    pack = tmp_path / "run.tar"
    runyard("pack", "1", "-o", pack)
    if fault == "escaping":
        with tarfile.open(pack, "a") as archive:
            archive.addfile(tarfile.TarInfo("../../outside"), io.BytesIO())
    else:
        content = pack.read_bytes()
        pack.write_bytes(
            {
                "cut off": content[:4096],
                "altered": content.replace(b"some words\n", b"SOME WORDS\n"),
                "not a pack": b"hello",
            }[fault]
        )
    assert "not a whole runyard pack" in colleague.refuses("import", pack)
    assert not list(tmp_path.rglob("outside"))
