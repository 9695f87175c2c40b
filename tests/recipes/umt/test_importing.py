"""A `train.log` of the original, as a run."""

import json
import shlex

import pytest
from recipes.umt.toy import README

from runyard.base.errors import UserError
from runyard.recipes.umt.importing import import_log, is_umt_log
from runyard.store.home import Home
from runyard.store.metrics import history
from runyard.store.status import state_of

FLAGS = [
    *README,
    "--epoch_size",
    "13000",
    "--stopping_criterion",
    "bleu_en_fr_valid,1",
]  # 102 iterations an epoch


def log_text(scores, first_epoch=0, folder="./dumped/test/abc"):
    def record(message):
        prefix = "INFO - 09/02/18 20:19:21 - 1 day, 0:00:05 - "
        return prefix + message.replace("\n", "\n" + " " * len(prefix)) + "\n"

    command = " ".join(word if word.startswith("--") else f"'{word}'" for word in FLAGS)
    assert shlex.split(command) == FLAGS
    messages = [
        "============ Initialized logger ============",
        f'attention: True\nback_directions: []\ncommand: python main.py {command} --exp_id "abc"\n'
        f"dump_path: {folder}\nexp_name: test",
    ]
    for epoch, bleu in enumerate(scores, first_epoch):
        messages.append(f"{'=' * 22} Starting epoch {epoch} ... {'=' * 22}")
        messages += [
            f"{step:7} -  123.45 sent/s -  3456.78 words/s - XE-en-en:  2.5000 || XE-fr-fr:  1.5000 || "
            "XE-fr-en-fr:  4.0000 || XE-en-fr-en: 10.1250 || ENC-L2-en:  4.2000 || ENC-L2-fr:  4.3000 - "
            "LR enc=1.0000e-04,dec=1.0000e-04 - Sentences generation time:  12.30s (40.00%)"
            for step in (100 * epoch + 50, 100 * epoch + 100)
        ]
        results = {
            "epoch": epoch,
            "ppl_en_fr_valid": 30.5,
            "bleu_en_fr_valid": bleu,
            "bleu_fr_en_valid": bleu + 2,
        }
        results["bleu_fr_en_fr_test"] = 61.25
        messages.append(f"{'=' * 22} End of epoch {epoch} {'=' * 22}")
        messages += [
            *(f"{key} -> {value:.6f}" for key, value in results.items()),
            f"__log__:{json.dumps(results)}",
        ]
    return "".join(map(record, messages))


@pytest.fixture
def imported(tmp_path):
    def read(content):
        (path := tmp_path / "train.log").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        assert is_umt_log(path)
        (run,) = import_log(path, Home(tmp_path / "runs"))
        return run

    return read


def test_a_whole_log_has_the_recipes_names_for_settings_and_metrics(imported):
    run = imported(log_text([9.0, 8.0, 7.0]))
    rows, job, state = history(run), run.record().job, state_of(run)
    assert [row["step"] for row in rows] == [50, 100, 102, 150, 200, 204, 250, 300, 306]
    assert (rows[0]["train/en-fr-en/loss"], rows[0]["lr"], rows[0]["tokens_per_s"]) == (10.125, 1e-4, 3456.78)
    assert rows[0]["train/loss"] == pytest.approx(4 * (1 - 0.9 * 50 / 100_000) + 14.125)
    scores = {"valid/bleu_en_fr": 8, "valid/bleu_fr_en": 10, "valid/bleu": 9, "test/bleu_fr_en_fr": 61.25}
    assert rows[5] == {"step": 204, "epoch": 1, "valid/ppl_en_fr": 30.5, **scores}
    assert (job.name, job.config["optim"]["lr"], job.config["model"]["layers"]) == ("test", 1e-4, 4)
    assert (job.command, job.recipe, state.status, state.seconds) == (None, None, "done", 86_405)


def test_a_log_that_stops_early_is_no_success(imported):
    assert state_of(imported(log_text([9.0, 8.0]))).status == "interrupted"
    crashed = state_of(
        imported(log_text([9.0]) + "Traceback (most recent call last):\nRuntimeError: out of memory\n")
    )
    assert (crashed.status, crashed.reason) == ("failed", "RuntimeError: out of memory")


def test_a_log_that_is_cut_anywhere_gives_no_wrong_number(imported):
    text = log_text([9.25])
    whole = {row["step"]: row for row in history(imported(text))}
    sizes = set()
    for end in range(text.index("    100 -"), len(text), 13):
        rows = history(imported(text[:end]))
        assert all(row.items() <= whole[row["step"]].items() for row in rows)
        sizes.add(sum(map(len, rows)))
    assert len(sizes) > 8


def test_a_log_without_its_start_keeps_its_numbers(imported):
    text = log_text([9.0, 8.0])
    rows = history(imported(text[text.index("Starting epoch 1") :]))
    assert [(row["step"], row.get("valid/bleu_en_fr")) for row in rows] == [(150, None), (200, 8)]


def test_a_restart_continues_the_same_run(imported):
    assert history(imported(log_text([9.0]) + log_text([8.0], first_epoch=1))) == history(
        imported(log_text([9.0, 8.0]))
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"My log:\n```\n{text}```\nAny ideas?".replace("  ", "\u00a0 "),
        lambda text: (
            "someone\n" + "".join(f"| {line.strip()} | |\n" for line in text.splitlines()) + "Footer"
        ),
        lambda text: text + "\0" * 100,
        lambda text: text.replace(" - ", " – ").replace("'", "’"),
    ],
)
def test_a_log_as_people_save_it(imported, saved):
    text = log_text([9.0, 8.0])
    ours, plain = imported(saved(text)), imported(text)
    assert (history(ours), ours.record().job) == (history(plain), plain.record().job)


def test_a_log_in_an_unmarked_encoding_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "train.log").write_bytes(log_text([9.0]).encode("utf-16-le"))
    assert is_umt_log(path)
    with pytest.raises(UserError, match=r"train\.log:1: "):
        import_log(path, Home(tmp_path / "home"))


def test_another_programs_log_is_not_taken_for_one(tmp_path):
    (path := tmp_path / "train.log").write_text("INFO - 09/02/18 20:19:21 - 0:00:00 - Initialized logger\n")
    assert not is_umt_log(path)


@pytest.mark.slow
def test_imported_logs_are_listed_and_compared(runyard, shared):
    runyard("import", shared / "formats/pasted/unsupervised-mt-logs.txt")
    runyard("import", runyard.write("train.log", log_text([9.0, 8.0, 7.0])))
    three, one, whole = sorted(runyard.json("ls"), key=lambda run: run["id"])
    assert [(run["name"], run["status"]) for run in (three, one)] == [
        ("endefr", "interrupted"),
        ("test", "interrupted"),
    ]
    assert (three["config"]["langs"], one["config"]["word_blank"], one["config"]["batch_size"]) == (
        "de,en,fr",
        0.2,
        32,
    )
    assert "para_dataset" not in three["config"]  # it is cut off
    assert whole["metrics"]["valid/bleu_en_fr"] == 7
    assert "n_enc_layers" in runyard("diff", 1, 2).stdout
    assert "MultistepAdam" not in runyard("logs", 2).stdout
    assert [row["valid/bleu"] for row in runyard.json("metrics", 3) if "epoch" in row] == [10, 9, 8]
    runyard("pack", 3, "--output", "three.tar")
    assert runyard("import", "three.tar").stdout.split() == ["4"]
