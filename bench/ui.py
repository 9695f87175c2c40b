"""python -m bench.ui: how soon the page shows many runs, a long curve and a large log, in Chromium."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from bench.launcher import copy_run
from bench.pairs import show
from runyard.store.metrics import SCRAPED, MetricsWriter
from runyard.store.run import Attempt

_RUNYARD = [sys.executable, "-m", "runyard"]
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_SPIKE = 50.0


@click.command()
@click.option("--runs", default=10_000, show_default=True)
@click.option("--points", default=1_000_000, show_default=True)
@click.option("--log-mb", default=1000, show_default=True)
@click.option("--repeats", default=5, show_default=True)
def main(runs: int, points: int, log_mb: int, repeats: int) -> None:
    """Each repeat has a new server, and a browser profile with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        home = _real_run(Path(scratch, "table"))
        copy_run(home, runs)
        print(f"Table of {runs:,} runs, seconds", flush=True)
        _show_all([_table(browser, home) for _ in range(repeats)])
        home = _real_run(Path(scratch, "curve"))
        _add_rows(home, 10, points)
        print(f"Curve of {points:,} points, seconds", flush=True)
        _show_all([_curve(browser, home, points + 1000 * (repeat + 1)) for repeat in range(repeats)])
        home = _real_run(Path(scratch, "log"))
        lines = _fill_log(home, log_mb)
        print(f"Log of {log_mb:,} MB and {lines:,} lines, seconds", flush=True)
        _show_all([_log(browser, home, lines) for _ in range(repeats)])


def _table(browser: Browser, home: Path) -> dict[str, float]:
    found, rows = {}, ".runs tbody tr"
    with _page(browser) as first, _page(browser) as page:
        started = time.perf_counter()
        with _served(home) as address:
            _until(first, address, rows)
            found["from starting `runyard ui`"] = time.perf_counter() - started
            first.close()
            found["from opening the page"] = _until(page, address, rows)
            found["sorted and filtered"] = _until(page, f"{address}&q=setting0>5&sort=metrics.loss", rows)
    return found


def _curve(browser: Browser, home: Path, free_step: int) -> dict[str, float]:
    found, line, query = {}, "[data-key=loss] .trace", "runs=1&metric=loss"
    with _served(home) as address, _page(browser) as page:
        _until(page, address, ".runs tbody tr")
        started = time.perf_counter()
        go = "to => { history.pushState(null, '', to); dispatchEvent(new Event('popstate')) }"
        page.evaluate(go, f"/curves?{query}")
        _wait(page, line)
        found["not yet read, coming from the table"] = time.perf_counter() - started
        if max(page.evaluate("document.querySelector('run-plot').model.chart.lines[0].trace.y")) != _SPIKE:
            sys.exit("the spike was lost")
        _add_rows(home, free_step, 100)
        started = time.perf_counter()
        page.request.get(f"{address.replace('/?', '/api/curves?')}&{query}")
        found["the server's answer after 100 new rows"] = time.perf_counter() - started
    with _served(home) as address, _page(browser) as page:
        direct = address.replace("/?", f"/curves?{query}&")
        found["not yet read, opened by its address"] = _until(page, direct, line)
    return found


def _log(browser: Browser, home: Path, lines: int) -> dict[str, float]:
    found = {}
    with _served(home) as address, _page(browser) as page:
        log = address.replace("/?", "/runs/1/log?")
        found["its end, not yet read"] = _until(page, log, f"[data-line='{lines}']")
        found["a search for its last line"] = _until(page, f"{log}&q=needle", f"a[href$='line={lines}'] mark")
        found["a line in its middle"] = _until(page, f"{log}&line={lines // 2}", ".marked")
        (server,) = (child for child in psutil.Process().children() if "ui" in child.cmdline())
        status = Path(f"/proc/{server.pid}/status").read_text()
        found["the server's peak memory, in MiB"] = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    return found


def _fill_log(home: Path, megabytes: int) -> int:
    """Gives the number of lines, of which only the last holds a needle."""
    line = "step={:05} loss=2.3456 lr=0.0003 grad_norm=0.9876 tokens_per_s=123456 elapsed=01:02:03\n"
    block = "".join(map(line.format, range(10_000))).encode()
    blocks = -(-megabytes * 10**6 // len(block))
    with (home / "1/attempt-1/log.txt").open("wb") as file:
        file.writelines([*[block] * blocks, b"a Needle\n"])
    return blocks * 10_000 + 1


def _real_run(folder: Path) -> Path:
    """A home with one run of a command with ten settings."""
    folder.mkdir()
    settings = [f"--setting{number}=0.5" for number in range(10)]
    command = [*_RUNYARD, "run", "--", "sh", "-c", "echo step=1 loss=9 lr=0.1", "sh", *settings]
    subprocess.run(command, cwd=folder, env=_environment(folder / "runs"), check=True, capture_output=True)
    return folder / "runs"


def _add_rows(home: Path, first: int, count: int) -> None:
    """Rows of a step, a time and two metrics, with one spike."""
    steps = np.arange(first, first + count)
    losses = 2 + 8 / np.sqrt(steps) + np.random.default_rng(0).normal(0, 0.05, count)
    losses[count // 3] = _SPIKE
    with MetricsWriter(Attempt.at(home / "1/attempt-1"), SCRAPED) as writer:
        pairs = zip(steps.tolist(), losses.tolist(), strict=True)
        writer.write_rows([{"step": step, "loss": loss, "lr": 3e-4} for step, loss in pairs])


@contextlib.contextmanager
def _served(home: Path) -> Iterator[str]:
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*_RUNYARD, "ui", "--port", "0"], env=_environment(home), **streams) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@contextlib.contextmanager
def _page(browser: Browser) -> Iterator[Page]:
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(300_000)
        page = context.new_page()
        page.wait_for_timeout(500)  # for the browser to finish starting its process
        yield page


def _until(page: Page, address: str, selector: str) -> float:
    started = time.perf_counter()
    page.goto(address, wait_until="commit")
    _wait(page, selector)
    return time.perf_counter() - started


def _wait(page: Page, selector: str) -> None:
    """This looks at every frame, where Playwright's own waiting backs off."""
    page.wait_for_function("selector => Boolean(document.querySelector(selector))", arg=selector)


def _environment(home: Path) -> dict[str, str]:
    places = {"RUNYARD_QUEUE": f"{home}/../queue", "RUNYARD_CACHE": f"{home}/../cache"}
    return {**os.environ, **places, "RUNYARD_HOME": str(home)}


def _show_all(results: list[dict[str, float]]) -> None:
    for label in results[0]:
        show(label, [result[label] for result in results])


if __name__ == "__main__":
    main()
