"""Every page, in a real browser, against real runs."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from runyard.store.reported import write_reported
from runyard.store.run import Attempt

from support import wait_until
from support.page import drag, ids, log_rows, shows

pytestmark = pytest.mark.slow


def assert_fits(page):
    """In a phone's width, only tables may scroll sideways."""
    page.set_viewport_size({"width": 380, "height": 800})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"), interval=0.1)
    page.set_viewport_size({"width": 1300, "height": 900})


def test_the_token_is_asked_for_and_leaves_the_address(open_page, address):
    site, token = address.split("/?token=")
    page = open_page(f"{site}/?q=mended")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(ids(page)).to_have_text(["10"])
    assert page.url == f"{site}/?q=mended"

    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("background-color", "rgb(16, 19, 24)")
    page.get_by_role("button", name="Switch to the light theme").click()
    page.goto("/runs/99")
    expect(page.locator("html")).to_have_css("background-color", "rgb(246, 247, 249)")
    expect(page.get_by_text("There is no run 99.")).to_be_visible()

    assert [cookie["value"] == token for cookie in page.context.cookies()] == [False]
    page.evaluate("localStorage.clear()")
    page.goto("/sweeps")
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_table_filters_sorts_and_picks_by_keyboard(runyard, page, script):
    expect(page.locator("td").get_by_role("link", name=script)).to_be_visible()
    assert_fits(page)
    page.keyboard.press("/")
    page.keyboard.type("s1 loss < 9")
    expect(ids(page)).to_have_text(["8", "7", "5", "1"])
    headings = ["", "Run", "Name", "Status", "Step", "loss", "lr", "width", "seed", "Time", "From", "Created"]
    expect(page.locator("thead th")).to_have_text(headings)
    page.get_by_role("link", name="loss", exact=True).press("Enter")
    expect(ids(page)).to_have_text(["5", "7", "1", "8"])
    page.keyboard.press("Enter")  # the heading has kept the focus
    expect(ids(page)).to_have_text(["1", "8", "7", "5"])
    page.get_by_label("Select run 1", exact=True).press("Space")
    page.get_by_label("Select run 5").press("Space")
    page.reload()
    expect(ids(page)).to_have_text(["1", "8", "7", "5"])
    page.get_by_role("link", name="Diff the two").press("Enter")
    expect(page.locator(".differences tr", has_text="lr").last).to_have_text("lr13")
    page.go_back()
    page.get_by_label("Filter").fill("los<1")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'loss'?")

    (runyard.home / "2/run.json").unlink()
    page.goto("/?status=damaged")
    expect(page.locator(".runs tbody tr")).to_have_text([re.compile("^2.*run.json is missing")])
    page.get_by_role("link", name="failed 2").click()
    expect(ids(page)).to_have_text(["9", "6"])
    page.get_by_text("Columns").click()
    page.get_by_label("loss", exact=True).uncheck()
    expect(page.locator("thead")).not_to_contain_text("loss")


def test_curves_and_the_sweep(page, script):
    page.goto("/curves?runs=1-2")
    shows(page, "loss", [[[1, 2], [14, 8]], [[1, 2], [15, 9]]])
    assert_fits(page)
    page.get_by_label("Mean over seeds").check()
    shows(page, "loss", [[[1, 2], [14.5, 8.5]]])
    page.get_by_label("Log scale").check()
    expect(page.locator("run-plot")).to_have_js_property("model.log", True)
    box = page.locator("run-plot").bounding_box()
    drag(page, (box["x"] + 200, box["y"] + 99), (box["x"] + 500, box["y"] + 99))
    expect(page).to_have_url(re.compile(r"seeds=1&log=1&from=1\.\d+&to=1\.\d+"))
    page.get_by_role("link", name="tokens").click()
    expect(page.get_by_text("recorded no metric 'tokens' are left out: 1, 2")).to_be_visible()
    page.get_by_role("link", name="step", exact=True).click()
    page.get_by_label("Runs", exact=True).fill("9")
    page.keyboard.press("Enter")
    shows(page, script, [[[1, 2], [1, 2]]])
    page.locator("run-plot").last.hover(position={"x": 30, "y": 60})
    expect(page.locator(".tip")).to_contain_text(script[:50])

    page.get_by_role("link", name="Sweeps").click()
    expect(page.locator("tbody tr")).to_contain_text("7 done1 failed4 lowest loss first, by last values")
    assert_fits(page)
    page.locator("td.name a").click()
    results = page.locator(".ranking tbody td.number:not(.id)")
    expect(results).to_have_text(["4", "7.500 ± 0.707", "8.500 ± 0.707", "11.50 ± 0.71"])
    expect(page.locator(".heat-map tbody td")).to_have_text(
        ["8.500", re.compile("^4.?1 failed$"), "11.50", "7.500"]
    )
    expect(page.locator(".parallel .trial")).to_have_count(4)
    assert_fits(page)
    page.locator(".grip").first.scroll_into_view_if_needed()
    box = page.locator(".grip").first.bounding_box()
    drag(page, (box["x"] + 12, box["y"] + 2), (box["x"] + 12, box["y"] + 60))
    expect(results).to_have_text(["4", "7.500 ± 0.707"])
    page.get_by_role("link", name="highest").click()
    expect(results).to_have_text(["7.500 ± 0.707", "4"])


def test_a_run_with_markup_everywhere(page, script, runyard):
    write_reported(Attempt.at(runyard.home / "9/attempt-1"), {"text": "typed", "model.act": script})
    page.locator("td").get_by_role("link", name=script).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"9 {script}")
    expect(page.locator(".remarks")).to_have_text(script)
    expect(page.locator(".finding", has_text=f"ValueError: {script}")).to_be_visible()
    expect(page.locator(".lineage li").last).to_have_text("10 mendeddoneafreshtext=plain")
    expect(page.get_by_role("region", name="Attempts")).to_contain_text("exit code 1")
    expect(page.locator("[data-key=loss] .gap")).to_have_text("×")
    assert_fits(page)
    page.get_by_role("link", name="settings").click()
    expect(page.get_by_role("region", name="Config")).to_have_text(f"text{script}")
    expect(page.get_by_role("region", name="Reported by the script")).to_have_text(f"model.act{script}")
    assert_fits(page)
    page.get_by_role("link", name="log", exact=True).click()
    expect(page.get_by_role("log")).to_contain_text(f"{script}100%Traceback")
    assert_fits(page)
    page.get_by_role("link", name="samples", exact=True).click()
    expect(page.locator(".sample pre")).to_have_text(f"{script} 2")
    expect(page.locator(".sample td")).to_have_text([script, "Hund"])
    expect(page.locator(".sample img")).to_have_js_property("naturalWidth", 16)
    page.get_by_role("slider").press("ArrowLeft")
    expect(page.locator(".sample img")).to_have_js_property("naturalWidth", 8)
    expect(page).to_have_url(re.compile("/runs/9/samples\\?step=1$"))
    assert_fits(page)
    page.goto("/runs/10")
    page.get_by_role("link", name="Diff with its parent").click()
    expect(page.locator(".patch .added")).to_have_text(f"print({script!r})")
    assert_fits(page)


def test_the_table_the_curve_and_the_log_follow_a_live_run(runyard, page, tmp_path):
    wait = f"until [ -e {tmp_path}/%s ]; do sleep 0.05; done"
    steps = f"seq 1900; echo step=1 loss=9; {wait % 'a'}; echo step=2 loss=7; {wait % 'b'}; echo the end"
    runyard("run", "-d", "--", "sh", "-c", steps)
    row = page.locator(".runs tbody tr").first
    expect(row).to_contain_text("running19")
    curve, log = page.context.new_page(), page.context.new_page()
    curve.goto("/runs/11")
    shows(curve, "loss", [[[1], [9]]])
    log.goto("/runs/11/log")
    expect(log.get_by_role("log")).to_contain_text("loss=9")
    (tmp_path / "a").touch()
    shows(curve, "loss", [[[1, 2], [9, 7]]])
    expect(row).to_contain_text("running27")
    (tmp_path / "b").touch()
    expect(row).to_contain_text("done27")
    screen = log.get_by_role("log")
    expect(screen).to_contain_text("the end")
    assert screen.evaluate("pre => pre.scrollHeight - pre.scrollTop - pre.clientHeight") < 2
    log.get_by_role("button", name="Show earlier lines").click()
    expect(log.get_by_role("button", name="Show earlier lines")).to_be_hidden()
    stored = (runyard.home / "11/attempt-1/log.txt").read_text().splitlines()
    assert log_rows(log) == list(enumerate(stored, 1))


def test_a_recipes_fork_branches_from_its_parent(runyard, page):
    runyard.write("book.txt", "to be or not to be\n" * 200)
    sizes = ["model.layers=1", "model.width=16", "train.batch_size=2", "resources.cpus=1"]
    runyard("run", "gpt2-tiny", "data.train=book.txt", "train.steps=2", "train.log_every=1", *sizes)
    runyard("fork", "11", "train.steps=4", "--at", "2")
    parent, fork = ([row["train/loss"] for row in runyard.json("metrics", run)] for run in ("11", "12"))
    page.goto("/curves?runs=11,12&metric=train/loss&x=tokens")
    shows(page, "train/loss", [[[128, 256], parent], [[256, 384, 512], [parent[-1], *fork[-2:]]]])
    page.get_by_role("link", name="12 gpt2-tiny").click()
    expect(page.locator(".tiles")).to_contain_text("tokens/s")
    expect(page.locator(".lineage")).to_contain_text("from step 2train.steps=4")
    page.get_by_role("link", name="samples", exact=True).click()
    preview = (runyard.home / "12/attempt-1/samples/step-00000004-text.txt").read_text(encoding="utf-8")
    expect(page.locator(".sample pre")).to_have_js_property("textContent", preview)


def test_a_recipes_previews_are_on_its_page(runyard, page):
    small = ["train.steps=2", "train.eval_every=1", "train.batch_size=2", "model.layers=1", "model.width=16"]
    runyard.write("job.yaml", "recipe: image_tokenizer\nconfig: {data: {shapes: 4}}")
    runyard("run", "job.yaml", *small, "resources.cpus=1")
    page.goto("/runs/11")
    page.get_by_role("link", name="samples", exact=True).click()
    for step in (2, 1):
        stored = runyard.home / f"11/attempt-1/samples/step-{step:08}-sheet.png"
        picture = page.get_by_alt_text(f"sheet at step {step}")
        with Image.open(stored) as sheet:
            expect(picture).to_have_js_property("naturalWidth", sheet.width)
        assert page.request.get(picture.get_attribute("src")).body() == stored.read_bytes()
        page.get_by_role("slider").press("ArrowLeft")


def test_a_report_needs_nothing_but_itself(runyard, open_page, tmp_path, script):
    runyard("report", "s1", "9", "-o", tmp_path / "report.html", "--title", f"</title>{script}")
    runyard("rm", "1-10")
    page = open_page((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(f"</title>{script}")
    expect(ids(page)).to_have_text([str(number) for number in range(1, 10)])
    shows(page, script, [[[1, 2], [1, 2]]])
    expect(page.locator(".heat-map tbody td")).to_have_count(4)
    page.locator(".runs td").get_by_role("link", name=script).click()
    expect(page.locator("#run-9 .sample pre")).to_be_visible()
    expect(page.locator("#run-9 .sample img")).to_have_js_property("naturalWidth", 16)
    expect(page.locator("#run-9 .finding", has_text=script)).to_be_visible()
    assert_fits(page)
    assert page.locator("a[href^='/']").count() == 0
