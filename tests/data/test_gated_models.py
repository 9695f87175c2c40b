"""Hugging Face's real client, against a stand-in on loopback that refuses as the Hub does."""

import http.server
import os
import subprocess
import sys
import threading

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("status", [401, 403])  # without a token; with one whose account has no access
def test_a_gated_model_says_how_to_get_access(tmp_path, status):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    script = "from runyard.data.hub import model_file; model_file('lab/gated', 'config.json')"
    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
        server.shutdown()
    message = result.stderr.splitlines()[-1]
    assert "UserError" in message
    assert "Ask for access at https://huggingface.co/lab/gated" in message
    assert "HF_TOKEN" in message
