"""A model hub on loopback that answers Hugging Face's real client, and whose main branches move."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.downloads = {}, {}, []
        self.garbles = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, name, files):
        """`files` is a folder, or contents by name. Returns the commit."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in Path(files).iterdir()}
        commit = self.main[name] = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def env(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None}

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        of_file = re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", path)
        found = of_file or re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?()", path)
        if not found or found[1] not in self.server.main:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        commit = self.server.main[found[1]] if found[2] in (None, "main") else found[2]
        if (files := self.server.commits.get(commit)) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not of_file:
            facts = {"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, {}, json.dumps(facts).encode())
        if (content := files.get(found[3])) is None:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        is_large = found[3].endswith(".safetensors")
        tag = hashlib.sha256(content) if is_large else hashlib.sha1(b"blob %d\0" % len(content) + content)
        if self.command == "GET":
            self.server.downloads.append(found[3])
        headers = {"X-Repo-Commit": commit, "ETag": f'"{tag.hexdigest()}"'}
        return self._answer(200, headers, content[::-1] if self.server.garbles else content)

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
