"""Every reader joins an attempt's sources in the same way."""

import pytest

from runyard.store.metrics import LastValues, MetricsWriter, history, sources_of
from runyard.store.run import Run
from runyard.store.sources import CAPTURED, EVENTS, LOGGED, SCRAPED, Declaration, declare, declared_goal
from runyard.ui.series import Series


@pytest.fixture
def run(runyard):
    runyard("run", "--", "true")
    return Run(runyard.home / "1")


def write(run, file, source, *rows):
    with MetricsWriter(run.latest(), file, source) as writer:
        writer.write_rows(list(rows))


def test_printed_text_gives_only_what_no_better_source_gives(run):
    follower, series = LastValues(), Series(run)
    write(run, SCRAPED, "", {"step": 9, "loss": 0.5, "valid/loss": 0.7}, {"step": 1, "test/loss": 3, "n": 2})
    assert follower(run)["step"] == 9
    series.refresh()
    write(run, EVENTS, "event file", {"step": 7, "loss": 0.1, "charts/n": 4})
    write(run, CAPTURED, "wandb", {"step": 2, "loss": 0.51, "val_loss": 0.71})
    assert history(run) == [
        {"step": 1, "test/loss": 3},
        {"step": 2, "loss": 0.51, "val_loss": 0.71},
        {"step": 7, "charts/n": 4},
    ]
    assert follower(run) == {"step": 7, "test/loss": 3, "loss": 0.51, "val_loss": 0.71, "charts/n": 4}
    series.refresh()
    steps = {name: series.points(name).steps.tolist() for name in series.names()}
    assert steps == {"test/loss": [1], "loss": [2], "val_loss": [2], "charts/n": [7]}
    named = {"test/loss": "printed", "loss": "wandb", "val_loss": "wandb", "charts/n": "event file"}
    assert sources_of(run.attempts()) == named


def test_a_name_that_the_user_asked_for_is_kept_beside_another_spelling(run):
    declare(run.latest(), [Declaration(name="loss", asked=True)])
    write(run, SCRAPED, "", {"step": 1, "loss": 0.5})
    write(run, CAPTURED, "wandb", {"step": 1, "train/loss": 0.51})
    assert history(run) == [{"step": 1, "loss": 0.5, "train/loss": 0.51}]


def test_files_without_declarations_are_merged_by_step(run):
    write(run, SCRAPED, "", {"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.4})
    write(run, LOGGED, "", {"step": 2, "loss": 0.41})
    assert history(run) == [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.41}]


def test_a_declared_direction_is_found_by_name_or_prefix(run):
    goals = [Declaration(name="val/*", goal="maximize"), Declaration(name="val/wer", goal="minimize")]
    declare(run.latest(), goals)
    assert [declared_goal(run, name) for name in ("val/wer", "val/f", "x")] == ["minimize", "maximize", None]
