import re
import shlex
from pathlib import Path

import pytest
import yaml

import runyard as api
from runyard.recipes import examples

from support.command_lines import parse

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_command_lines_shown_parse():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|; )runyard (.*?)(?=; | [<>] |$)", text, re.MULTILINE)
    assert len(lines) > 100
    for line in lines:
        parse(shlex.split(line, comments=True))


def test_the_release_check_names_every_example():
    assert set(examples()) <= set(re.findall(r"[\w-]+", (ROOT / ".ci/examples").read_text()))


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in index] == ["index.md"]


def test_the_site_has_each_page_in_the_part_where_the_index_has_it():
    start, *parts = (ROOT / "docs/index.md").read_text().split("\n## ")
    texts = {"Start": start} | dict(part.split("\n", 1) for part in parts)
    index = {title: re.findall(r"\((\S+\.md)\)", text) for title, text in texts.items()}
    _, *sections = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]
    assert [{title: pages} for title, pages in index.items()] == sections


@pytest.mark.parametrize(
    ("page", "jobs"),
    [("README.md", 4), ("docs/job-files.md", 1), ("docs/sweeps.md", 40), ("docs/queue.md", 2)],
)
def test_the_job_files_shown_plan(runyard, page, jobs):
    runyard.write("job.yaml", blocks(page, "yaml")[0])
    assert len(runyard.json("plan", "job.yaml")) == jobs


@pytest.mark.slow
def test_the_api_page_names_all_that_is_exported_and_its_examples_run(runyard):
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in api.__all__ if f"`{name}" not in text or getattr(api, name) is None] == []
    script, notebook = blocks("docs/api.md", "python")
    runyard.write("train.py", script)
    runyard("run", "--sweep", "steps=2,3", "--", "python", "train.py", "steps=1")
    assert (
        runyard("run", "--", "python", "-c", f"{notebook}print(len(results), len(curves))").stdout == "2 5\n"
    )
