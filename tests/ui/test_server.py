"""Whom the server answers, and with what."""

import http.client
import json
import os
import shutil
import socket
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest

from runyard.base.files import file_digest
from runyard.spec.target import Target
from runyard.store import records, tickets
from runyard.store.home import Home
from runyard.store.query import live
from runyard.store.snapshots import Snapshots

ADDRESSES = [
    "/",
    "/page.js",
    "/api/runs",
    "/api/runs/9",
    "/api/runs/9/why",
    "/api/runs/9/log?file=attempt+1",
    "/api/runs/9/samples/1/grid",
    "/api/runs/9/log/search?file=attempt+1&q=error",
    "/api/runs/9/files",
    "/api/runs/9/usage",
    "/api/samples?runs=9",
    "/api/table.csv?runs=1-8",
    "/api/curves?runs=9",
    "/api/sweeps",
    "/api/sweeps/1",
    "/api/diff?a=9&b=10",
]


@pytest.mark.slow
def test_it_answers_only_reads_by_loopback_with_the_token(runyard, address):
    def ask(path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, headers=headers)
        return connection.getresponse()

    def stamps():
        return {path: path.lstat().st_mtime_ns for path in runyard.home.rglob("*")}

    port, before = urlsplit(address).port, stamps()
    own = [found for child in psutil.Process().children() for found in child.net_connections()]
    assert [found.laddr.ip for found in own if found.laddr.port == port] == ["127.0.0.1"]
    entry = ask(f"/sweeps?a=1&{urlsplit(address).query}")
    assert entry.status == 200 and "HttpOnly" in entry.getheader("Set-Cookie")
    cookie, token = entry.getheader("Set-Cookie").partition(";")[0], address.partition("token=")[2]
    bearer = {"Authorization": f"Bearer {token}"}
    for path in ADDRESSES:
        assert [ask(path).status, ask(path, Cookie=f"{cookie}x").status] == [401, 401], path
        assert [ask(path, **bearer).status, ask(path, "POST", **bearer).status] == [200, 405], path
        # A server on any other port is sent the cookie, so it must lead to no data.
        with_cookie = ask(path, Cookie=cookie, Authorization=f"Bearer {cookie.partition('=')[2]}")
        assert with_cookie.status == (401 if path.startswith("/api/") else 200), path
    assert token not in cookie
    for host in ("example.test", f"localhost.example.test:{port}"):
        assert ask("/api/runs", Host=host, **bearer).status == 403
    assert ask(f"/api/runs?{urlsplit(address).query}", Host="localhost:9").status == 200  # through a tunnel
    assert ask("/?token=%C3%A9").status == 401
    assert stamps() == before


@pytest.mark.slow
def test_a_port_in_use_is_named(runyard):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "it is in use" in runyard.refuses("ui", "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    "place",
    ["attempt-1/log.txt", "attempt-1/samples/step-00000001-grid.png", "attempt-1/samples", "attempt-1", "."],
)
def test_nothing_is_served_through_a_link_out_of_the_home(runyard, get, tmp_path, place):
    inside = runyard.home / "9" / place
    inside.symlink_to(shutil.move(inside, tmp_path / "outside"))
    for path in [path for path in ADDRESSES if "9" in path]:
        assert "leads out of the home" in get(path).text, path
    assert len(get("/api/runs").json["rows"]) == 10


def test_nor_is_a_hidden_file_among_the_logs(runyard, get, tmp_path):
    (tmp_path / "outside").write_text("private\n")
    (runyard.home / "9/attempt-1/.hidden.txt").symlink_to(tmp_path / "outside")
    assert get("/api/runs/9/log?file=attempt 1, .hidden").status_code == 404
    assert get("/api/runs/9").json["logs"] == ["attempt 1"]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_nor_is_the_code_in_a_diff(runyard, recorded, get, tmp_path, depth):
    stored = Snapshots(runyard.home).content_path(file_digest(recorded.project / "awkward.py"))
    inside = [stored, *stored.parents][depth]
    inside.symlink_to(shutil.move(inside, tmp_path / "outside"))
    assert "leads out of the home" in get("/api/diff?a=9&b=10").text


def test_nor_are_the_last_metrics_of_a_run_that_has_not_ended(runyard, get, tmp_path):
    (tmp_path / "outside").write_text('{"step": 1, "private": 7}\n')
    (runyard.home / "10/attempt-1/outcome.json").unlink()
    (runyard.home / "10/attempt-1/metrics.jsonl").symlink_to(tmp_path / "outside")
    assert "private" not in get("/api/runs").text


def test_wrong_requests_get_a_reason(runyard, get):
    os.mkfifo(runyard.home / "1/attempt-1/metrics.jsonl")
    for path, code, reason in [
        ("/api/runs/9/log?file=../run.json", 404, "no such log"),
        ("/api/runs/9/samples/7/grid", 404, "no sample"),
        ("/static/../app.py", 404, "not found"),
        ("/api/sweeps/2", 404, "no sweep"),
        ("/api/curves?runs=77", 400, "no run '77'"),
        ("/api/curves?runs=2&x=age", 400, "step, time or tokens"),
        ("/api/runs?q=loss<few", 400, "not a number"),
        ("/api/runs/1", 422, "not a plain file"),
    ]:
        assert (get(path).status_code, reason in get(path).json["error"]) == (code, True), path
    assert get("/api/curves?runs=2&smooth=nan&from=9&to=x").status_code == 200


def test_damage_spoils_only_its_own_row(runyard, get):
    (runyard.home / "2/run.json").write_text('{"format": 1, "id"')
    (runyard.home / "3/attempt-1/outcome.json").write_bytes(b"\0\xff")
    shutil.rmtree(runyard.home / "4/attempt-1")
    with (runyard.home / "1/attempt-1/metrics-scraped.jsonl").open("ab") as file:
        file.write(b'\xff\0\n{"step": 3, "loss": "text"}\n{"step": 4, "lo')
    record = runyard.home / "10/run.json"
    record.write_bytes(record.read_bytes().replace(b"mended", b"\xff"))
    statuses = [row["status"] for row in get("/api/runs?q=&sort=id").json["rows"]]
    assert statuses[:5] == ["done", "damaged", "damaged", "damaged", "done"] and statuses[9] == "damaged"
    curves = get("/api/curves?runs=1-5").json
    assert [line["trace"]["y"] for line in curves["charts"][0]["lines"]] == [[14, 8], [6, 4]]
    assert len(curves["notes"]) == 3
    assert get("/api/sweeps/1").json["counts"] == {"done": 4, "failed": 1}
    (runyard.home / "sweeps/1/sweep-1.json").write_text("[")
    assert "damaged" in get("/api/sweeps").json["sweeps"][0]["damage"]


def test_an_ended_run_is_read_again_only_when_it_changes(runyard, get, monkeypatch):
    read, summarize = [], live.summarize
    monkeypatch.setattr(live, "_COARSEST_CLOCK_SECONDS", -1)
    monkeypatch.setattr(live, "summarize", lambda run, *rest: read.append(run.id) or summarize(run, *rest))
    get("/api/runs")
    runyard("tag", "3", "paper")
    assert [row["id"] for row in get("/api/runs?q=PAPER").json["rows"]] == [3]
    assert read == [*range(1, 11), 3]


def test_slurms_last_word_and_each_log_are_shown(runyard, get):
    first, target = Home(runyard.home).run("6").latest(), Target(name="big", backend="slurm")
    (first.run.path / "attempt-0").mkdir()
    first.log_of(1).write_text("from rank 1\n")
    first.claim_next(msgspec.structs.replace(first.request(), target=target, launcher="gone"))
    (runyard.home / "tickets").mkdir()
    record = tickets.TicketRecord(launcher="gone", target=target, slots=[[6]], user=0, created=0)
    (ticket,) = tickets.publish(runyard.home, {1: record})
    ticket.claim_job_id("4711")
    records.write(
        ticket.path / "poll.json",
        tickets.Poll(jobs={0: tickets.Sighting(phase="pending", detail="Priority")}),
    )
    ticket.slots()[0].output_path.write_text("module: not found\n")
    (row,) = get("/api/runs?status=queued").json["rows"]
    assert "4711" in row["reason"] and row["remark"] == "Priority"
    ticket.open_path.unlink()  # so that `ls` asks no scheduler
    assert "queued  Priority" in runyard("ls", "6").stdout
    run = get("/api/runs/6").json
    assert [(one["target"], one["job"]) for one in run["attempts"]] == [("local", None), ("big", "4711")]
    assert run["logs"] == ["attempt 2, Slurm", "attempt 1", "attempt 1, rank 1"]
    assert get("/api/runs/6/log?file=attempt 1, rank 1").json["rows"] == [[1, "from rank 1"]]
    first.run.latest().write_outcome(
        records.Outcome(status="failed", reason="not submitted: no quota", time=0)
    )
    assert "failed  not submitted" in runyard("ls", "6").stdout


def test_long_tables_come_in_pages(runyard, get):
    record = json.loads((runyard.home / "1/run.json").read_text())
    for number in range(11, 131):
        (folder := runyard.home / str(number)).mkdir()
        (folder / "attempt-1").symlink_to("../1/attempt-1")
        (folder / "run.json").write_text(json.dumps({**record, "id": number}))
    pages = [get(f"/api/runs?page={page}").json["rows"] for page in (1, 2)]
    assert [row["id"] for rows in pages for row in rows] == list(range(130, 0, -1))
    assert len(pages[0]) == 100
