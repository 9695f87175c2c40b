"""One home of real runs for all these tests, the server, and a browser that reaches nothing else."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from runyard.store.home import Home
from runyard.ui.app import create_app
from runyard.ui.reader import Reader

from support import Runyard

SCRIPT = "<script>window.hit=1</script><img src=x onerror=window.hit=1>"
PATIENCE = 120_000
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

# Its loss at step s is 12 / lr / s + width + seed.
TRIAL = """
[ "$1$2$3" != 312 ] || exit 1
for step in 1 2; do echo "step=$step loss=$(( 12 / $1 / step + $2 + $3 ))"; done
"""
AWKWARD = """
import io, os, sys
import runyard
from PIL import Image
from runyard.store.run import Attempt
from runyard.store.samples import write_samples

text = sys.argv[2]
for step in (1, 2):
    runyard.log({text: step, "loss": 5 if step == 1 else float("nan")}, step=step)
    Image.new("RGB", (8 * step, 8)).save(picture := io.BytesIO(), "PNG")
    named = {"story": f"{text} {step}", "pairs": f"en\\tde\\n{text}\\tHund\\n", "grid": picture.getvalue()}
    write_samples(Attempt.at(os.environ["RUNYARD_ATTEMPT"]), step, named)
print(f"\\x1b[31m{text}\\x1b[0m\\n10%\\r100%")
raise ValueError(text)
"""


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Runs 1 to 8 are a sweep, of which 6 failed. Run 9 has markup wherever text can go; 10 is its fork."""
    folder = tmp_path_factory.mktemp("recorded")
    driver = Runyard(folder, folder / "cache")
    driver.write("trial.sh", TRIAL)
    driver.write("awkward.py", AWKWARD)
    sweep = "sweep: {metric: loss, parameters: {lr: [1, 3], width: [1, 4], seed: [1, 2]}}"
    driver.write("job.yaml", f"command: sh trial.sh {{lr}} {{width}} {{seed}}\n{sweep}")
    driver("run", "job.yaml", code=1)
    driver("run", f"name={SCRIPT}", "--", "python", "awkward.py", "--text", SCRIPT, code=1)
    driver("note", "9", SCRIPT)
    driver.write("awkward.py", f"print({SCRIPT!r})")
    driver("fork", "9", "name=mended", "text=plain", "--code", "current")
    return driver


@pytest.fixture
def runyard(runyard, recorded):
    shutil.copytree(recorded.home, runyard.home, symlinks=True)
    return runyard


@pytest.fixture
def get(runyard):
    client = create_app(Reader(Home(runyard.home)), "key").test_client()
    return lambda path, /, **query: client.get(
        path, query_string=query or None, headers={"Authorization": "Bearer key"}
    )


@pytest.fixture
def script():
    return SCRIPT


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        if os.environ.get("CI"):
            pytest.fail("chromium is missing, and CI may not skip the tests that need it")
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield (started := playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"]))
        started.close()


@pytest.fixture
def address(runyard):
    """What `runyard ui` printed."""
    server = runyard.start("ui", "--port", "0", env={"SSH_CONNECTION": None})
    assert "Showing the runs" in server.stdout.readline()
    return server.stdout.readline().strip()


@pytest.fixture
def page(open_page, address):
    return open_page(address)


@pytest.fixture
def open_page(browser):
    """Opens an address. The test fails if the page runs planted markup, throws, or asks any other place."""
    faults, contexts = [], []

    def open_(address):
        site = address.partition("/?")[0]

        def refuse(route):
            faults.append(f"asked for {route.request.url}")
            route.abort()

        contexts.append(
            context := browser.new_context(base_url=site, viewport={"width": 1300, "height": 900})
        )
        context.set_default_timeout(PATIENCE)
        context.route(lambda url: url != site and not url.startswith(f"{site}/"), refuse)
        context.on("weberror", lambda error: faults.append(str(error.error)))
        # The policy would stop planted markup from running, and so hide that it was taken for markup.
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        page = context.new_page()
        page.goto(address)
        return page

    yield open_
    for context in contexts:
        faults += [page.url for page in context.pages if page.evaluate("window.hit")]
        context.close()
    assert faults == []
