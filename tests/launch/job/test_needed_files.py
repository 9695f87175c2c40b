"""What one run wrote, in the hands of another."""

import re

import pytest

from runyard.base.reflinks import clone
from runyard.spec.file_references import Reference, in_command

MEANS = ["overlay", "links", "landlock", "copies"]
WRITES = (
    "mkdir -p out ../results; echo old > out/a-9.pt; sleep .05; echo new > out/a-10.pt; echo r > ../results/r"
)


def log_of(runyard, run):
    return runyard("logs", run).stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["p", "run:1/a b.pt", "--x=run:last/*.pt"], ["p", "/r 1/a b.pt", "--x=/r last/*.pt"]),
        (["p", "rerun:1/a", "a run:1/b", "runs:/1/m"], ["p", "rerun:1/a", "a run:1/b", "runs:/1/m"]),
        ("p run:1/a | q --x=run:2/b;", "p '/r 1/a' | q --x='/r 2/b';"),
        (["bash", "-c", "p 'run:1/a' run:2/$i"], ["bash", "-c", "p '/r 1/a' run:2/$i"]),
    ],
)
def test_a_reference_is_a_whole_word_or_value_and_its_path_stays_one_word(command, expected):
    assert in_command(command, lambda one: f"/r {one.run}/{one.path}") == expected
    assert str(Reference("1", "a")) == "run:1/a"


@pytest.mark.slow
def test_files_are_listed_named_kept_from_rm_and_packed(runyard, tmp_path):
    ended = runyard("run", "--", "bash", "-c", f'{WRITES}; echo o > "$RUNYARD_OUTPUT/o"; false', code=1)
    assert "It wrote 4 files" in ended.stderr
    listed = runyard.json("files", 1)
    assert [(one["path"], one["size"]) for one in listed] == [
        ("$RUNYARD_OUTPUT/o", 2),
        ("../results/r", 2),
        ("out/a-10.pt", 4),
        ("out/a-9.pt", 4),
    ]
    words = ["run:last/out/a-*.pt", "run:1/o", "run:1/../results/r", "run:1/**/a-9.pt"]
    assert runyard("run", "--", "cat", *words).stdout == "new\no\nr\nold\n"
    assert runyard("fork", 2).stdout == "new\no\nr\nold\n"
    assert "Did you mean 'out/a-9.pt'" in runyard.refuses("run", "--", "cat", "run:1/out/a-9.p")
    assert "run:7/x names a run's file" in runyard.refuses("run", "--", "cat", "run:7/x")
    assert "reads run 1's files" in runyard.refuses("rm", 1)
    runyard("pack", 2, "-o", tmp_path / "p.tar")
    assert runyard("import", tmp_path / "p.tar").stdout.split() == ["4", "5"]
    runyard("rm", 1, 2, 3)
    assert runyard("fork", 5).stdout == "new\no\nr\nold\n"


@pytest.mark.slow
@pytest.mark.parametrize("means", MEANS)
def test_a_job_reads_what_its_needs_wrote_and_cannot_change_it(runyard, means):
    runyard.write("data/meta.txt", "stale\n")
    runyard.write("use.py", "open('data/train.bin', 'a').write('mine'); print(open('data/train.bin').read())")
    runyard.write(
        "job.yaml",
        """
        jobs:
          - name: prepare
            command: echo fresh > data/meta.txt; printf ids > data/train.bin; ln -s "$PWD/data/meta.txt" link
          - {name: middle, command: 'mkdir deep; echo m > deep/m', needs: prepare}
          - name: train
            needs: middle
            command: |
              cat data/meta.txt link deep/m; python use.py
              (echo x > link && rm link) 2>/dev/null || true
              (echo x > run:middle/deep/m) 2>/dev/null || true
        """,
    )
    runyard("run", "job.yaml", env={"RUNYARD_ISOLATION": means})
    assert log_of(runyard, 3) == "fresh\nfresh\nm\nidsmine\n"
    assert f'"isolation": "{means}"' in (runyard.home / "3/work.json").read_text()
    contents = [
        {one["path"]: open(one["location"]).read() for one in runyard.json("files", run)}  # noqa: SIM115
        for run in (1, 2, 3)
    ]
    assert contents == [
        {"data/meta.txt": "fresh\n", "data/train.bin": "ids", "link": "fresh\n"},
        {"deep/m": "m\n"},
        {"data/train.bin": "idsmine"},
    ]


@pytest.mark.slow
def test_a_fork_starts_among_copies_and_a_resume_takes_its_newest_file(runyard, tmp_path):
    runyard("run", "--", "bash", "-c", 'echo x >> count; echo y >> "$RUNYARD_OUTPUT/o"; cat count')
    assert runyard("fork", 1, "--with-files").stdout == "x\nx\n"
    assert [[one["size"] for one in runyard.json("files", run)] for run in (1, 2)] == [[2, 2], [4, 4]]
    runyard.write(
        "job.yaml",
        f"""
        command: 'test -e {tmp_path}/tried || (touch {tmp_path}/tried; exit 1); {WRITES}; false'
        resume: {{command: [cat, 'run:self/out/a-*.pt']}}
        retries: 2
        """,
    )
    output = runyard("run", "job.yaml").stdout
    assert "has yet to write the file that `resume:` names" in output and output.endswith("new\n")


@pytest.mark.slow
def test_trials_that_are_added_read_the_run_that_was_last_at_first(runyard):
    runyard("run", "--", "bash", "-c", WRITES)
    runyard.write("job.yaml", "{command: 'cat {file} # {x}', config: {file: run:last/out/a-9.pt, x: 1}}")
    runyard("run", "job.yaml", "--sweep", "x=1,2")
    runyard("resume", "s1", "--sweep", "x=3")
    assert log_of(runyard, 4) == "old\n"


@pytest.mark.slow
def test_a_recipe_reads_a_commands_file(runyard):
    runyard("run", "--", "bash", "-c", "seq 3000 > book.txt")
    runyard("run", "gpt2-tiny", "data.train=run:1/book.txt", "train.steps=1", "train.batch_size=2")
    assert runyard.json("show", 2)["needs"] == {"run:1": [1]}


@pytest.mark.slow
def test_a_fork_of_a_fork_with_files_starts_among_the_same_files_and_not_the_projects(runyard, tmp_path):
    runyard.write("count", "stale\n")
    runyard.write("job.yaml", "{command: 'echo {word} >> count; cat count', config: {word: a}}")
    runyard("run", "job.yaml")
    assert runyard("fork", 1, "--with-files", "word=b").stdout == "stale\na\nb\n"
    assert runyard("fork", 2, "word=c").stdout == "stale\na\nc\n"
    runyard("fork", 3, "--sweep", "word=d,e")
    runyard("resume", "s1", "--sweep", "word=f")
    assert runyard("logs", 6).stdout == "stale\na\nf\n"
    runyard("pack", 3, "-o", tmp_path / "run.tar")  # with run 1, and without its parent
    assert runyard("import", tmp_path / "run.tar").stdout.split() == ["7", "8"]
    runyard("rm", 1, "--force")
    assert runyard("fork", 8, "word=g").stdout == "stale\na\ng\n"
    assert "a run that has been removed" in runyard.refuses("fork", 2)


@pytest.mark.slow
def test_a_link_that_a_parent_made_from_a_relative_path_leads_to_the_forks_own_file(runyard):
    line = 'test -e last || ln -s "$(realpath count)" last; echo x >> last; cat count'
    runyard("run", "--", "sh", "-c", line)
    assert runyard("fork", 1, "--with-files").stdout == "x\nx\n"
    assert (runyard.home / "1/work/project/count").read_text() == "x\n"


@pytest.mark.slow
def test_without_any_means_a_needs_output_counts_towards_what_may_be_copied(runyard, tmp_path):
    (tmp_path / "probe").write_text("x")
    if clone(tmp_path / "probe", tmp_path / "clone"):
        pytest.skip("this file system has reflinks")
    runyard.env["RUNYARD_ISOLATION"] = "copies"
    runyard("run", "name=make", "--", "sh", "-c", 'truncate -s 300M "$RUNYARD_OUTPUT/big"')
    command = ["sh", "-c", 'test -s "$RUNYARD_NEED_MAKE/big"']
    refusal = runyard("run", "needs=make", "--", *command, code=1).stdout
    shared = re.search(r"`shared: (.*?)`", refusal)[1]
    runyard("run", "needs=make", f"shared={shared}", "--", *command)
