"""A command is skipped only if all that it reads is declared and unchanged."""

import os

import pytest

pytestmark = pytest.mark.slow

SWEEP = "command: [sh, train.sh, '{x}']\nsweep: {parameters: {x: %s}}\n"


def new_runs(runyard, *words, **options):
    before = len(runyard.run_folders())
    runyard("run", *words, **options)
    return len(runyard.run_folders()) - before


def test_a_sweep_that_declares_no_inputs_runs_again_and_records_no_data(runyard):
    runyard.write("job.yaml", SWEEP % "[1]")
    runyard.write("train.sh", "cat data/train.txt")
    runyard.write(".gitignore", "data/")
    runyard.write("data/train.txt", "old")
    assert [new_runs(runyard, "job.yaml") for _ in range(2)] == [1, 1]
    assert runyard.json("show", "2")["data"] == {}


def test_a_job_is_reused_only_if_its_image_cannot_have_changed(runyard):
    runyard.write("job.yaml", SWEEP % "[1]" + "inputs: []")
    runyard.write("runyard.yaml", "targets: {box: {backend: local, container: docker}}")
    (stand_in := runyard.write("../bin/docker", "#!/bin/sh\n")).chmod(0o755)
    runyard.env["PATH"] = f"{stand_in.parent}:{runyard.env['PATH']}"
    for image, again in (("tiny:latest", 1), (f"tiny@sha256:{'0' * 64}", 0)):
        assert [new_runs(runyard, "job.yaml", f"image={image}", "--on", "box") for _ in range(2)] == [
            1,
            again,
        ]


def test_running_again_skips_only_the_trials_that_succeeded(runyard):
    runyard.write("job.yaml", SWEEP % "[1, 0]" + "inputs: []")
    runyard.write("train.sh", "[ $1 != 0 ]")
    assert new_runs(runyard, "job.yaml", code=1) == 2
    assert new_runs(runyard, "job.yaml", code=1) == 1
    runyard.write("job.yaml", SWEEP % "[1, 2]" + "inputs: []")
    runyard.write("nohup.out", "what runyard printed")
    assert new_runs(runyard, "job.yaml") == 1
    assert "Skipping 2 jobs" in runyard("run", "job.yaml").stderr
    assert new_runs(runyard, "job.yaml", "--again") == 2


def test_a_sweep_runs_again_after_any_change_to_what_it_reads(runyard, tmp_path):
    for name in ("sets/a/0.txt", "sets/b/0.txt", "shards/0.bin", "site/some_lib-1.0.dist-info/METADATA"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("old")
    runyard.write("job.yaml", SWEEP % "[1]" + f"inputs: [$DATA_PATH, .env, '{tmp_path}/shards/*.bin']")
    runyard.write("train.sh", "true")
    runyard.write(".env", "MODEL=small")
    env = {"DATA_PATH": str(tmp_path / "sets/a"), "PYTHONPATH": str(tmp_path / "site")}
    words = ["job.yaml"]
    package = tmp_path / "site/some_lib-1.0.dist-info"
    changes = {
        "the variable": lambda: env.update(DATA_PATH=str(tmp_path / "sets/b")),
        "the data behind it": lambda: (tmp_path / "sets/b/0.txt").write_text("new"),
        ".env": lambda: runyard.write(".env", "MODEL=large"),
        "a package": lambda: package.rename(package.with_name("some_lib-2.0.dist-info")),
        "a file behind the glob": lambda: (tmp_path / "shards/0.bin").write_text("new"),
        "the code": lambda: runyard.write("train.sh", "true # edited"),
        "a program named like a log": lambda: runyard.write("a.out", "").chmod(0o755),
        "the resources": lambda: words.append("resources.cpus=1"),
    }
    assert [new_runs(runyard, *words, env=env) for _ in range(2)] == [1, 0]
    for what, change in changes.items():
        change()
        assert new_runs(runyard, *words, env=env) == 1, what
    assert new_runs(runyard, *words, env=env) == 0


def test_a_flag_named_like_a_secret_is_a_setting_like_any_other(runyard):
    def run_with(token):
        return new_runs(runyard, "inputs=[]", "--sweep", "x=1", "--", "echo", "x=0", "--token", token)

    assert [run_with("char"), run_with("word")] == [1, 1]
    assert runyard("logs", "2").stdout.startswith("x=1 --token")


def test_the_same_command_in_another_folder_is_another_experiment(runyard):
    runyard.write("pyproject.toml", "")
    for folder in "ab":
        runyard.write(f"{folder}/t.sh", f"echo {folder}")
    words = ["inputs=[]", "--sweep", "x=1", "--", "sh", "t.sh", "x=0"]
    assert [new_runs(runyard, *words, cwd=runyard.project / folder) for folder in "aba"] == [1, 1, 0]


def test_a_run_whose_inputs_changed_under_it_stands_in_for_none(runyard, tmp_path):
    (data := tmp_path / "data").write_text("old")
    words = [f"inputs=[{data}]", "--sweep", "x=1", "--", "sh", "-c", f"echo new > {data}", "x=0"]
    runyard("run", *words)
    data.write_text("old")
    assert new_runs(runyard, *words) == 1


@pytest.mark.parametrize(("declared", "names"), [("inputs: []", "pjj"), ("", "pjpj")])
def test_a_needed_command_is_reused_only_if_it_declares_its_inputs(runyard, declared, names):
    runyard.write("p.yaml", f"command: echo prepared\n{declared}")
    runyard.write("j.yaml", "command: echo trained\nneeds: p.yaml")
    runyard("run", "j.yaml")
    runyard("run", "j.yaml")
    assert "".join(run["name"] for run in runyard.json("ls")) == names


def test_a_trial_runs_again_once_the_run_that_it_needs_has_gone_on(runyard):
    runyard("run", "--", "true", "epochs=1")
    words = ["needs=1", "inputs=[]", "--sweep", "x=1", "--", "true", "x=0"]
    assert [new_runs(runyard, *words) for _ in range(2)] == [1, 0]
    runyard("resume", "1", "epochs=2")
    assert new_runs(runyard, *words) == 1


def test_an_input_that_matches_nothing_is_refused(runyard):
    os.mkfifo(runyard.project / "pipe")
    assert "dtaa/*.txt matches nothing" in runyard.refuses("run", "inputs=dtaa/*.txt", "--", "true")
    assert "a pipe" in runyard.refuses("run", "inputs=pipe", "--", "true")


def test_a_command_does_not_continue_on_other_inputs(runyard):
    runyard.write("job.yaml", "command: test $SIZE = 2\nresume: true\ninputs: [$SIZE]")
    runyard("run", "job.yaml", env={"SIZE": "1"}, code=1)
    assert "$SIZE changed since run 1" in runyard("resume", "1", env={"SIZE": "2"}, code=2).stderr
    runyard("resume", "1", "inputs=null", env={"SIZE": "2"})


def test_a_fork_in_place_shows_an_edited_module_and_is_no_other_seed(runyard):
    runyard.write("t.py", "import model; print(f'loss={model.LOSS}'); open('result.txt', 'a').write('x')")
    runyard.write("model.py", "LOSS = 1\n")
    runyard("run", "--in-place", "--", "python", "-B", "t.py", "--seed", "1")
    runyard("fork", "1", "seed=2")
    runyard.write("model.py", "LOSS = 9\n")
    runyard("fork", "1", "seed=3")
    runyard("gc")
    assert "code: the same" in runyard("diff", "2").stdout
    assert "-LOSS = 1\n+LOSS = 9" in runyard("diff", "3").stdout
    assert sorted(row["runs"] for row in runyard.json("table")) == [[1, 2], [3]]


def test_a_fork_in_place_shows_an_edited_config_but_not_what_a_run_wrote(runyard):
    runyard.write("t.sh", 'echo loss=1; mkdir "$1"; echo "$1" | tee "$1/config.json" > results.json')
    runyard.write("config.json", '{"depth": 1}\n')
    runyard("run", "--in-place", "--", "sh", "t.sh", "seed=1")
    runyard("fork", "1", "seed=2")
    runyard.write("config.json", '{"depth": 9}\n')
    runyard("fork", "1", "seed=3")
    assert '+{"depth": 9}' in runyard("diff", "3").stdout
    assert sorted(row["runs"] for row in runyard.json("table")) == [[1, 2], [3]]


def test_a_fork_in_place_shows_edited_settings_under_any_name(runyard):
    runyard.write("t.sh", 'echo loss=1; echo "$1" > prompts/last.txt')
    runyard.write("prompts/system.txt", "Be brief.\n")
    runyard("run", "--in-place", "--", "sh", "t.sh", "seed=1")
    runyard.write("prompts/system.txt", "Be kind.\n")
    runyard("fork", "1", "seed=2")
    shown = runyard("diff", "2").stdout
    assert "+Be kind." in shown and "last.txt" not in shown


def test_a_run_shows_ignored_data_that_changed_while_it_waited_and_is_not_reused(runyard):
    runyard.write(".gitignore", "table.csv")
    table = runyard.write("table.csv", "1" * (2 << 20))
    runyard.write("t.sh", f'head -c1 table.csv; test "$1" = seed=2 || echo 2 > {table}')
    runyard.write("job.yaml", "command: sh t.sh seed={seed}\nconfig: {seed: 1}\ninputs: []")
    sweep = ["run", "job.yaml", "--sweep", "seed=1,2", "sweep.parallel=1", "env.RUNYARD_ISOLATION=copies"]
    runyard(*sweep)
    assert "table.csv, between submission and start" in runyard("show", "2").stdout
    assert [(runyard.home / f"{run}/attempt-1/changed-data.json").exists() for run in "12"] == [False, True]
    table.write_text("1" * (2 << 20))
    runyard(*sweep)
    assert len(runyard.run_folders()) == 3


def test_a_trial_in_place_records_the_code_that_it_found_at_its_start(runyard):
    runyard.write("t.sh", "echo loss=1; echo 'echo loss=9' > new; mv new t.sh")
    runyard("run", "--in-place", "--sweep", "seed=1,2", "sweep.parallel=1", "--", "sh", "t.sh", "seed=0")
    assert "+echo loss=9" in runyard("diff", "1", "2").stdout
    assert sorted(row["runs"] for row in runyard.json("table")) == [[1], [2]]


def test_a_job_file_that_is_itself_run_counts_as_code(runyard):
    for loss in (1, 9):
        runyard.write("job.sh", f"#!/bin/sh\necho loss={loss}\n")
        runyard("run", "job.sh")
    assert "+echo loss=9" in runyard("diff", "1", "2").stdout
    assert sorted(row["runs"] for row in runyard.json("table")) == [[1], [2]]


def test_an_edit_in_place_is_noticed_in_a_folder_of_any_size(runyard):
    runyard.write(".gitignore", "data/")
    last = runyard.write("data/deep/last.txt", "old")
    for number in range(10_001):
        os.link(runyard.project / ".gitignore", runyard.project / f"data/{number}")
    runyard.write("t.sh", f'test "$1" = seed=2 || echo new > {last}')
    runyard("run", "--sweep", "seed=1,2", "sweep.parallel=1", "--", "sh", "t.sh", "seed=0")
    (attempt,) = runyard.json("show", "2")["attempts"]
    assert attempt["changed_data"] == ["data/deep/last.txt"] and attempt["is_data_checked"]
    assert "last.txt" in runyard("diff", "1", "2").stdout


def test_a_run_that_ended_before_its_data_was_checked_says_so_and_is_not_reused(runyard):
    words = ["inputs=[t.sh]", "--sweep", "x=1", "--", "sh", runyard.write("t.sh", "").name, "x=0"]
    runyard("run", *words)
    (checked := runyard.home / "1/attempt-1/data-checked.json").write_text(
        checked.read_text().replace("true", "false")
    )
    assert "before all its data was checked" in runyard("show", "1").stdout
    assert new_runs(runyard, *words) == 1


def test_an_input_that_changed_while_a_seed_waited_gives_it_its_own_row(runyard, tmp_path):
    (data := tmp_path / "data").write_text("1")
    runyard.write("t.sh", f"echo loss=$(cat {data}); echo 9 >> {data}")
    runyard(
        "run", f"inputs=[{data}]", "--sweep", "seed=1,2", "sweep.parallel=1", "--", "sh", "t.sh", "seed=0"
    )
    assert str(data) in runyard.json("diff", "1", "2")["data"]
    assert sorted(row["runs"] for row in runyard.json("table")) == [[1], [2]]


@pytest.mark.parametrize("place", ["own", "shared", "absolute"])
def test_a_need_runs_again_once_a_file_that_it_made_is_edited_or_gone(runyard, tmp_path, place):
    file = {"own": "$RUNYARD_OUTPUT/ids", "shared": "../prepared/ids", "absolute": f"{tmp_path}/ids"}[place]
    (tmp_path / "prepared").mkdir()
    runyard.write("p.yaml", f"command: echo 1 > {file}\ninputs: []\nshared: [../prepared]")
    runyard.write("j.yaml", "command: echo trained\nneeds: p.yaml")
    runyard("run", "j.yaml")
    runyard("gc")
    assert new_runs(runyard, "j.yaml") == 1
    if place == "own":
        (runyard.home / "1/output/ids").write_text("edited")
    else:
        (runyard.project / file).unlink()
    assert new_runs(runyard, "j.yaml") == 2


def test_a_trial_runs_again_once_the_file_that_it_read_of_another_run_is_edited(runyard):
    runyard("run", "--", "sh", "-c", "echo 1 > $RUNYARD_OUTPUT/ids")
    words = ["inputs=[]", "--sweep", "x=1", "--", "echo", "run:1/ids", "x=0"]
    assert [new_runs(runyard, *words) for _ in range(2)] == [1, 0]
    (runyard.home / "1/output/ids").write_text("edited")
    assert new_runs(runyard, *words) == 1


def test_a_variable_that_the_command_itself_names_need_not_be_declared(runyard):
    runyard.write("job.yaml", "command: echo {x} $RATE\ninputs: []\nsweep: {parameters: {x: [1]}}")
    assert [new_runs(runyard, "job.yaml", env={"RATE": rate}) for rate in "112"] == [1, 0, 1]


def test_a_fork_that_gets_other_weights_from_a_run_that_went_on_is_no_other_seed(runyard):
    runyard("run", "--", "sh", "-c", 'echo "loss=${0#*=}" > w.pt', "epochs=1")
    runyard("run", "--", "sh", "-c", 'cat "$0"', "run:1/w.pt", "seed=1")
    runyard("resume", "1", "epochs=2")
    assert "run 1 changed since run 2" in runyard("fork", "2", "seed=2").stderr
    assert list(runyard.json("diff", "3")["data"]) == ["files of run 1"]
    assert sorted(row["runs"] for row in runyard.json("table", "2", "3")) == [[2], [3]]
