"""Downloads from a web server on this machine."""

import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from runyard.base.errors import UserError
from runyard.base.storage import StorageError
from runyard.data.remote import fetch


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        site, name = self.server, self.path.partition("?")[0][1:]
        links = "".join(f'<a href="{file}">{file}</a>' for file in site.files).encode()
        content = site.files.get(name) if name else links
        self.send_response(site.status or (404 if content is None else 200))
        content = content or b""
        self.send_header("Content-Type", "application/octet-stream" if name else "text/html")
        if site.describes:
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.server.downloads += 1
        self.wfile.write(content[: len(content) // 2] if self.server.cuts > 0 else content)
        self.server.cuts -= 1

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNYARD_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"b.txt": b"second", "a.txt": b"first!", "c.bin": b"other!"}
        server.status, server.describes, server.downloads, server.cuts = None, True, 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def contents(url):
    return [path.read_bytes() for path in fetch(url)]


def test_fetched_once_and_again_after_a_change_at_either_end(site):
    url = f"{site.url}/a.txt?download=1"
    (copy,) = fetch(url)
    assert (copy.name, contents(url), site.downloads) == ("a.txt", [b"first!"], 1)
    site.files["a.txt"] = b"newer!"
    assert (contents(url), site.downloads) == ([b"newer!"], 2)
    copy.write_bytes(b"cut")
    assert (contents(url), site.downloads) == ([b"newer!"], 3)


def test_what_cannot_be_checked_is_fetched_each_time(site):
    site.describes = False
    assert contents(f"{site.url}/a.txt") == [b"first!"]
    site.files["a.txt"] = b"newer!"
    assert contents(f"{site.url}/a.txt") == [b"newer!"]


def test_a_glob_and_its_use_offline(site, capsys):
    first, second = fetch(f"{site.url}/*.txt")
    assert first.parent == second.parent
    site.shutdown()
    site.server_close()
    assert contents(f"{site.url}/*.txt") == [b"first!", b"second"]
    assert "Using the copy in the cache" in capsys.readouterr().err
    with pytest.raises(StorageError, match=r"c\.bin: Cannot connect"):
        fetch(f"{site.url}/c.bin")


def test_a_cut_download_is_retried_and_never_kept(site, tmp_path):
    site.cuts = 2
    (copy,) = fetch(f"{site.url}/a.txt")
    site.cuts, site.files["a.txt"] = 3, b"newer!"
    with pytest.raises(StorageError, match=r"cannot download .*a\.txt"):
        fetch(f"{site.url}/a.txt")
    assert copy.read_bytes() == b"first!"
    assert not list(tmp_path.rglob("*.tmp"))


def test_several_fetchers_at_once(site):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(contents, [f"{site.url}/a.txt"] * 4)) == [[b"first!"]] * 4


def test_a_file_that_is_gone_is_not_taken_from_the_cache(site):
    fetch(f"{site.url}/a.txt")
    del site.files["a.txt"]
    with pytest.raises(UserError, match=r"a\.txt: there is no such file"):
        fetch(f"{site.url}/a.txt")
    with pytest.raises(UserError, match="no file matches"):
        fetch(f"{site.url}/*.npz")


def test_secrets_in_an_address_are_neither_shown_nor_stored(site, tmp_path, capsys):
    url = site.url.replace("//", "//me:hunter2@") + "/a.txt?sig=hunter2"
    assert contents(url) == [b"first!"]
    site.status = 403
    with pytest.raises(StorageError, match="HTTP status 403") as failure:
        fetch(url.replace("a.txt", "b.txt"))
    stored = "".join(f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file())
    assert "hunter2" not in stored + capsys.readouterr().err + str(failure.value)


def test_an_unknown_scheme(site):
    with pytest.raises(UserError, match="cannot use hdfs://"):
        fetch("hdfs://127.0.0.1/a.txt")
