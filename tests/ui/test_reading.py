"""In a real browser: what is on the page is true, stays put, and can be found."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from runyard.store.home import Home
from runyard.store.samples import write_samples
from runyard.store.usage import Usage, UsageWriter

from support import wait_until
from support.made_runs import losses, make
from support.page import after_a_poll, ids, log_rows, shows, y_ticks, zoom

pytestmark = pytest.mark.slow


@pytest.fixture
def home(runyard):
    return Home(runyard.home)


def test_the_table_of_runs(runyard, home, page):
    for seed in range(1, 41):
        lr = [0.001, 0.0001][seed % 2]
        rows = [{"step": 1, "lr": lr, "accuracy": seed / 100}]
        make(home, rows, name=f"{'long ' * 20}lr={lr if seed < 12 else '1e-3'} seed={seed}", lr=lr, seed=seed)
    runyard("tag", "50", "3-layers")
    page.reload()
    tag = page.locator(".tag")
    expect(tag).to_have_text("3-layers")
    assert tag.evaluate(
        "one => one.getBoundingClientRect().right <= one.closest('td').getBoundingClientRect().right"
    )

    for condition in ("lr=0.001", "seed=1"):
        wanted = [str(run["id"]) for run in runyard.json("ls", "--where", condition)]
        page.get_by_label("Filter").fill(condition)
        expect(ids(page)).to_have_text(sorted(wanted, key=int, reverse=True))
    for words in ("3,7", "s1 3, 7,99"):
        page.goto(f"/?q={words}")
        expect(ids(page)).to_have_text(["7", "3"])

    page.goto("/?q=11-50")
    expect(page.locator("td[title='0.001']").first).to_have_text("1e-3")
    page.get_by_text("Columns").click()
    expect(page.locator(".choice label", has_text="lr")).to_have_text(["lr (logged)", "lr"])
    page.keyboard.press("Escape")
    page.locator(".runs").evaluate("one => one.scrollTop = one.scrollHeight")
    page.get_by_role("link", name="accuracy", exact=True).click()
    expect(page.locator("th[aria-sort=descending]")).to_have_text("accuracy")
    expect(ids(page).first).to_have_text("50")
    expect(ids(page).first).to_be_in_viewport()


def test_what_was_typed_outlasts_a_poll_and_a_diff_tells_values_apart(home, page):
    make(home, [{"step": 1, "loss": None, "accuracy": 0.4000001}])
    make(home, [{"step": 1, "loss": 1.5, "accuracy": 0.4000002}])
    for address, label in [("/curves?runs=1", "Runs"), ("/runs/9/log", "Search the log")]:
        page.goto(address)
        box = page.get_by_label(label, exact=True)
        box.fill("half typed")
        box.blur()
        after_a_poll(page)
        expect(box).to_have_value("half typed")

    page.goto("/diff?a=1&b=9")
    expect(page.locator(".differences tr", has_text=re.compile("^command"))).to_contain_text(
        "sh trial.sh 1 1 1"
    )
    expect(page.locator(".differences .group", has_text="data")).to_contain_text("not compared")
    page.get_by_label("First run").fill("11")
    page.get_by_label("Second run").fill("12")
    after_a_poll(page)
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".differences tr", has_text="accuracy")).to_have_text("accuracy0.40000010.4000002")
    expect(page.locator(".differences tr", has_text="loss")).to_have_text("lossNaN1.50000")
    page.get_by_role("link", name="Swap").click()
    expect(page.get_by_label("First run")).to_have_value("12")


def test_curves(runyard, home, open_page, page, tmp_path):
    make(home, losses([2 - step / 100 for step in range(100)]), name="my baseline")
    make(home, losses([3, 50, 9000]), name="diverged")
    make(home, [{"step": step, "loss": y, "rate": 1} for step, y in enumerate([100, 0, 1])])
    make(home, losses([10, 7.5, 5, 2.5, 0] + [-2.5 * step for step in range(1, 16)]))
    shutil.rmtree(runyard.home / "2")

    page.goto("/curves?runs=1, 2 3")
    shows(page, "loss", [[[1, 2], [14, 8]], [[1, 2], [17, 11]]])
    expect(page.locator(".note")).to_contain_text("no run '2'")
    page.goto("/curves?runs=my baseline")
    expect(page.locator(".legend li")).to_have_text(["11 my baseline"])

    page.goto("/curves?runs=14&smooth=0.3")
    expect(page.locator(".raw")).to_have_count(1)
    expect(page.locator(".trace")).to_have_attribute("d", page.locator(".raw").get_attribute("d"))

    page.goto("/curves?runs=13&log=1")
    page.get_by_text("Metrics: 2 of 2").click()
    page.get_by_role("button", name="Only loss").click()
    expect(page.locator(".chart")).to_have_count(1)
    expect(page.locator(".point")).to_have_count(2)
    expect(page.locator("figcaption")).to_contain_text("without values of zero or less")
    assert (y_ticks(page)[0], y_ticks(page)[-1]) == (1, 100)

    page.goto("/curves?runs=my baseline,diverged")
    runyard("report", "11", "12", "-o", tmp_path / "report.html")
    for shown in (page, open_page((tmp_path / "report.html").as_uri())):
        expect(shown.locator(".trace")).to_have_count(2)
        assert max(y_ticks(shown)) >= 8000
        zoom(shown, 0.5, 0.9)
        wait_until(lambda shown=shown: 1 < min(y_ticks(shown)) < max(y_ticks(shown)) < 1.6, interval=0.1)
        shown.locator("run-plot").first.dblclick()
        wait_until(lambda shown=shown: max(y_ticks(shown)) >= 8000, interval=0.1)


def test_flat_huge_and_tiny_curves_get_axes_with_distinct_labels(home, page):
    curves = {
        "flat": [3, 3],
        "zero": [0, 0],
        "huge": [-1e308, 1e308],
        "tiny": [5e-324, 1e-323],
        "close": [0.4000001, 0.4000002],
        "wide": [1e-300, 1e99],
    }
    make(home, [{"step": step, **{name: values[step] for name, values in curves.items()}} for step in (0, 1)])
    for scale in ("", "&log=1"):
        page.goto(f"/curves?runs=11{scale}")
        for name in curves:
            chart = page.locator(f"[data-key={name}] run-plot > svg")
            expect(chart).to_be_visible()
            labels = chart.locator(".y-tick").all_text_contents()
            assert len(set(labels)) == len(labels) >= 2, name
            assert "NaN" not in chart.inner_html(), name


def test_a_parameter_that_was_drawn_by_its_logarithm_has_such_an_axis(runyard, page):
    sweep = "{method: random, max_trials: 4, parameters: {lr: {low: 0.1, high: 1.0, log: true}}}"
    runyard.write("job.yaml", f"command: echo step=1 loss={{lr}}\nsweep: {sweep}")
    runyard("run", "job.yaml")
    low, second, _, high = sorted(run["config"]["lr"] for run in runyard.json("ls", "s2"))
    page.goto("/sweeps/2")
    expect(page.locator(".trial")).to_have_count(4)
    heights = page.locator(".trial line").evaluate_all("all => all.map(one => one.y1.baseVal.value)")
    bottom, above, _, top = sorted(heights, reverse=True)
    assert (high / low) ** ((bottom - above) / (bottom - top)) == pytest.approx(second / low, rel=1e-3)


def test_a_long_log_is_searched_and_a_finding_leads_to_its_line(runyard, page):
    log = runyard.home / "9/attempt-1/log.txt"
    lines = [f"line {number}" for number in range(1, 100_001)]
    lines[41_999] = "a Needle here"
    log.write_text("\n".join(lines) + "\n" + log.read_text())
    page.goto("/runs/9")
    link = page.locator(".finding pre a").last
    number = int(link.inner_text().rpartition(":")[2])
    link.click()
    marked = page.locator(".marked")
    expect(marked).to_have_text(log.read_bytes().decode().split("\n")[number - 1])
    expect(marked).to_be_in_viewport()
    page.get_by_label("Search the log").fill("needle")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="42000 a Needle here").click()
    expect(marked).to_have_text("a Needle here")
    expect(marked).to_be_in_viewport()
    page.get_by_role("button", name="Show later lines").click()
    expect(page.locator("[data-line='43000']")).to_have_text("line 43000")

    single = "".join(f"\r{step:5}/12000 {'#' * 60}" for step in range(1, 12_001))
    nested = "".join(f"\n\rbatch {step}\x1b[A" for step in range(1, 12_001))
    (runyard.home / "1/attempt-1/log.txt").write_bytes(f"start\n{single}\nepoch 1{nested}\n\nend\n".encode())
    page.goto("/runs/1/log")
    expect(page.get_by_role("log")).to_contain_text("end")
    shown = ["start", f"12000/12000 {'#' * 60}", "epoch 1", "batch 12000", "end"]
    assert [text for _, text in log_rows(page)] == shown


def test_a_retry_takes_neither_the_log_nor_the_error_away(runyard, page, tmp_path):
    runyard.write(
        "flaky.py",
        f"""
        import os, time
        is_first = not os.path.exists("{tmp_path}/fail")
        print("first try" if is_first else "second try", flush=True)
        while not os.path.exists("{tmp_path}/fail" if is_first else "{tmp_path}/end"):
            time.sleep(0.05)
        assert not is_first, "the shard is empty"
        """,
    )
    runyard("run", "-d", "retries=1", "--", "python", "flaky.py")
    page.goto("/runs/11/log")
    expect(page.get_by_role("log")).to_contain_text("first try")
    (tmp_path / "fail").touch()
    expect(page.get_by_role("link", name="Go to attempt 2")).to_be_visible()
    expect(page.get_by_role("log")).to_contain_text("the shard is empty")
    page.get_by_role("link", name="overview").click()
    expect(page.locator(".finding")).to_contain_text(re.compile("Attempt 1: .*the shard is empty", re.DOTALL))
    (tmp_path / "end").touch()


def test_the_overview_draws_what_the_job_used(home, page):
    attempt = make(home, []).latest()
    writer = UsageWriter(attempt)
    for time, cpus in [(105, 1.5), (110, 3)]:
        writer.add(Usage(time, 5, cpus, memory=2**29, gpu_percent=20 * cpus, gpu_memory=2**31))
    page.goto("/runs/11")
    for name, values in [
        ("CPU, busy cores", [1.5, 3]),
        ("Memory, GiB", [0.5, 0.5]),
        ("GPU, percent busy", [30, 60]),
        ("GPU memory, GiB", [2, 2]),
    ]:
        shows(page, name, [[[5, 10], values]])


def test_samples_of_several_runs_stand_side_by_side_by_step(home, page, script):
    for step in (2, 5):
        write_samples(home.run("10").latest(), step, {"story": f"mended {step}"})
    page.goto("/samples?runs=9,10")
    stories = page.locator(".sample pre")
    expect(stories).to_have_text([f"{script} 2", "mended 5"])
    expect(page.locator("figcaption", has_text="story")).to_have_text(["story from step 2", "story"])
    assert stories.first.bounding_box()["y"] == stories.last.bounding_box()["y"]
    page.get_by_role("link", name="Earlier").click()
    expect(stories).to_have_text([f"{script} 2", "mended 2"])


def test_a_report_starts_with_its_result_and_every_link_leads_somewhere(runyard, home, open_page, tmp_path):
    for seed in range(50):
        make(home, [{"step": 1, "loss": 1, "accuracy": seed % 2}], depth=seed % 2, seed=seed // 2)
    for number, accuracy in enumerate([0.9, 0.9, 0.5, 0.5, 0.1, 0.1, 0.3, 0.3], 1):
        with (runyard.home / f"{number}/attempt-1/metrics.jsonl").open("a") as file:
            file.write(f'{{"step": 2, "accuracy": {accuracy}}}\n')
        outcome = runyard.home / f"{number}/attempt-1/outcome.json"
        outcome.write_text(outcome.read_text().replace('"loss":', f'"accuracy": {accuracy}, "loss":'))
    runyard("report", "s1", "10-60", "-m", "accuracy", "-o", tmp_path / "report.html")
    page = open_page((tmp_path / "report.html").as_uri())
    expect(page.locator("main table").first.locator("tbody tr").first).to_contain_text("0.9000")
    expect(page.locator(".note").first).to_have_text("Highest accuracy first, by last values.")
    expect(page.locator(".top-result")).to_have_count(1)
    targets = page.locator("main a[href]").evaluate_all("all => all.map(one => one.getAttribute('href'))")
    assert {"#run-10", "#row-60"} <= set(targets)
    assert page.evaluate("all => all.filter(one => !document.getElementById(one.slice(1)))", targets) == []
    page.locator(".runs td.name a[href='#run-10']").click()
    expect(page.locator("#run-10 .tiles")).to_be_in_viewport()
