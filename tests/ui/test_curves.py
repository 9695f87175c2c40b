"""The numbers behind the charts, against the plain reader and against sums done by hand."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.store import metrics
from runyard.store.home import Home
from runyard.store.metrics import LOGGED, SCRAPED, LastValues, history
from runyard.store.records import Parent
from runyard.store.run import Run
from runyard.ui import columns, picture, terminal
from runyard.ui.chart import Options, Trace
from runyard.ui.downsample import smoothed
from runyard.ui.figure import Look
from runyard.ui.reader import Reader
from runyard.ui.series import Series

from support.made_runs import REQUEST, append, fill, losses, make


def lines(home, runs, **options):
    return Reader(home).curves(runs, Options(metrics=["loss"], **options)).charts[0].lines


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "made")


VALUES = st.none() | st.integers(-9, 9) | st.floats(allow_nan=False, allow_infinity=False)
ROWS = st.builds(
    lambda step, values: json.dumps({**values, "step": step}),
    st.integers(0, 12),
    st.dictionaries(st.sampled_from(["a", "b", "time", "m0", "é", 'quo"te']), VALUES, max_size=3),
)
WRITES = st.tuples(st.sampled_from([LOGGED, SCRAPED]), st.lists(ROWS | st.sampled_from(["", "{", "[1]"])))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(WRITES | st.integers(0, 12), max_size=8), st.integers(0, 20))
def test_reading_as_it_grows_gives_what_the_plain_reader_gives(tmp_path_factory, events, cut):
    """A number among the events is a resume from that step."""
    run = make(Home(tmp_path_factory.mktemp("home")), [])
    series, last_values = Series(run), LastValues()
    for event in events:
        if isinstance(event, int):
            fill(run.latest().claim_next(REQUEST), [], 100, start_step=event)
            continue
        text = "".join(f"{line}\n" for line in event[1])
        for part in (text[:cut], text[cut:]):
            append(run.latest().path / event[0], part)
            series.refresh()
            last_values(run)
    series.refresh()
    rows, last = history(run), {}
    for name in {name for row in rows for name in row} - {"step"} | set(series.names()):
        steps, values, _ = series.points(name)
        found = [(step, None if math.isnan(y) else y) for step, y in zip(steps, values, strict=True)]
        assert found == [(row["step"], row[name]) for row in rows if name in row]
    for row in metrics.counted_rows(run):
        last |= {**row, "step": rows[-1]["step"]}
    assert last_values(run) == last


def test_a_long_curve_keeps_its_spikes_and_is_read_once(home, monkeypatch):
    values = np.random.default_rng(0).uniform(1, 2, 60_000)
    values[[123, 40_000]], values[50_001] = (70, 80), -5
    run, reader = make(home, losses(values.tolist())), Reader(home)
    trace = reader.curves([run], Options()).charts[0].lines[0].trace
    assert len(trace.x) < 1700 and (trace.x[0], trace.x[-1]) == (1, 60_000)
    assert {(124, 70), (40_001, 80), (50_002, -5)} <= set(zip(trace.x, trace.y, strict=True))

    decoded, new_lines = [], columns.Columns._new_lines
    monkeypatch.setattr(
        columns.Columns, "_new_lines", lambda self: (decoded.append(one) or one for one in new_lines(self))
    )
    append(run.latest().path / LOGGED, row := '{"step": 60001, "loss": 3}\n')
    zoomed = reader.curves([run], Options(span=(59_900, 70_000))).charts[0].lines[0].trace
    assert (zoomed.y, decoded) == ([*values[-102:], 3], [row.encode()])


def test_smoothing_neither_lags_nor_remembers_a_spike():
    x = np.arange(100.0)
    assert smoothed(x, 2 * x, 0.1, 800)[1] == pytest.approx(2 * x)
    y = smoothed(x, np.where(x == 20, 1e30, 1.0), 0.1, 800)[1]
    assert y[15:26] == pytest.approx(1e30 / 11) and (y[26:] == 1).all()


@pytest.mark.parametrize("x", [np.arange(100.0), np.arange(100.0) ** 2, np.arange(5000.0)])
def test_a_straight_line_stays_straight_when_smoothed(x):
    places, y = smoothed(x, 10 - 10 * x / x[-1], 0.3, 800)
    assert y == pytest.approx(10 - 10 * places / x[-1], abs=1e-9) and y[-1] < 0.01


def test_smoothing_calms_the_end_of_a_curve_too():
    noisy = np.resize([1.0, 3.0], 200)
    assert smoothed(np.arange(200.0), noisy, 0.3, 800)[1][-50:] == pytest.approx(2, abs=0.1)


def test_seeds_become_a_mean_and_a_band_over_those_that_got_that_far(home):
    seeds = [[4, 2], [6, 4, 1], [11, None, 3]]
    runs = [make(home, losses(values), lr=1, seed=seed) for seed, values in enumerate(seeds)]
    runs += [make(home, losses([9]), lr=lr, seed=seed) for lr, seed in ((2, 0), (3, 0), (3, 1))]
    found = Reader(home).curves(runs, Options(seeds=True))
    assert [entry.label for entry in found.legend] == ["lr=1 (mean of 3)", "4 run", "lr=3 (mean of 2)"]
    mean, alone, _ = found.charts[0].lines
    assert (mean.trace.y, mean.band.low, mean.band.high, mean.gaps) == ([7, 3, 2], [4, 2, 1], [11, 4, 3], [2])
    assert alone.band is None


def test_a_mean_counts_only_the_seeds_that_have_its_metric(home):
    rows = [[{**row, **more} for row in losses([1])] for more in ({"acc": 1}, {"acc": 3}, {})]
    runs = [make(home, own, seed=seed) for seed, own in enumerate(rows)]
    for names, said in ((["acc"], "(mean of 2)"), (["loss", "acc"], "(mean of 3, 2 for acc)")):
        (entry,) = Reader(home).curves(runs, Options(metrics=names, seeds=True)).legend
        assert entry.label.endswith(said)


def test_seeds_with_their_own_output_folders_are_one_line(home):
    runs = [
        make(home, losses([seed]), lr=lr, seed=seed, output_dir=f"out/{lr}-s{seed}")
        for lr in (0.001, 0.0001)
        for seed in (1, 2)
    ]
    found = Reader(home).curves(runs, Options(seeds=True))
    assert [entry.label for entry in found.legend] == ["lr=1e-3 (mean of 2)", "lr=1e-4 (mean of 2)"]


def test_time_leaves_out_waiting_and_redone_work_and_a_fork_continues_it(home):
    run = make(home, losses([9, 8, 70]))
    fill(run.latest().claim_next(REQUEST), losses([7, 6], first=3, started=5000), 5000, start_step=2)
    fork = make(home, losses([5], first=4, started=9000), parent=Parent(id=1, step=3), started=9000)
    second = make(home, losses([4], first=5, started=9900), parent=Parent(id=2, step=4), started=9900)
    parent, branch = lines(home, [run, fork], axis="time")
    assert parent.trace == Trace([10, 20, 30, 40], [9, 8, 7, 6])
    assert (branch.trace, branch.branch, branch.trunk) == (Trace([30, 40], [7, 5]), (30, 7), None)
    (alone,) = lines(home, [second], axis="time")
    assert (alone.trunk, alone.trace) == (Trace([10, 20, 30, 40], [9, 8, 7, 5]), Trace([40, 50], [5, 4]))
    run.path.rename(home.path / "removed")
    assert lines(home, [fork])[0].trace == Trace([4], [5])


def test_an_evaluation_is_placed_between_the_token_counts(home):
    rows = [
        {"step": 1, "loss": 9},
        {"step": 2, "tokens": 20},
        {"step": 3, "loss": 8},
        {"step": 4, "tokens": 60},
    ]
    run = make(home, rows)
    assert lines(home, [run], axis="tokens")[0].trace == Trace([10, 40], [9, 8])
    assert "no times" in Reader(home).curves([run], Options(axis="time")).notes[0]


@pytest.mark.slow
def test_a_real_runs_rows_have_times_which_no_reader_takes_for_a_metric(recorded):
    run = Run(recorded.home / "1")
    (line,) = lines(Home(recorded.home), [run], axis="time")
    assert (
        0
        < line.trace.x[0]
        <= line.trace.x[1]
        <= run.latest().outcome().time - run.latest().start().time + 0.01
    )
    assert history(run) == [{"step": 1, "loss": 14}, {"step": 2, "loss": 8}]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[1e308, -1e308], [1.7e308, 1.7e308, 1e-300], [0, 5e-324, 1e-323]])
def test_the_largest_and_smallest_floats_are_drawn(home, values, log):
    runs = [make(home, losses(values * 4), seed=seed) for seed in (1, 2)]
    for options in (Options(), Options(smoothing=0.3, seeds=True)):
        found = Reader(home).curves(runs, options)
        assert found.notes == ["Values beyond ±1e+100 are drawn at that limit."] * (max(values) > 1)
        assert all(np.isfinite(line.trace.y).all() for line in found.charts[0].lines)
        text = terminal.draw(found.charts[0], "ab", ("step", 1), (60, 12), log=log, colour=False, look=Look())
        assert "┤" in text or "│" in text
    assert picture.draw(found, "a", "svg", log=log).startswith(b"<?xml")
