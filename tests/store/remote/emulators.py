"""Object storage for tests: moto and gcp-storage-emulator, in a network namespace with no route out.

s3fs and gcsfs must only ever run in there, since by default they contact cloud metadata addresses.

    with isolated_network() as network, Bucket(network, "gs", tmp_path / "server") as bucket:
        bucket.put("train.tok16", local_file)
        network.run([RUNYARD, "run", ...], env=bucket.env, cwd=tmp_path)
"""

import contextlib
import inspect
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

RUNYARD = Path(sys.executable).with_name("runyard")
SERVER_PORT, RELAY_PORT = 9023, 9024  # free, since each namespace is new

_OUTSIDE_SETTINGS = ("AWS_", "GOOGLE_", "CLOUDSDK_", "GCSFS_", "FSSPEC_", "STORAGE_EMULATOR")
_CALL = "import pickle, runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*pickle.load(sys.stdin.buffer))"
_AWAIT_SERVER = f"""
import socket, sys, time, urllib.request
for _ in range(1200):
    if socket.socket().connect_ex(("127.0.0.1", {SERVER_PORT})) == 0:
        break
    time.sleep(0.05)
else:
    sys.exit("the storage emulator did not start")
if sys.argv[1] == "s3":
    urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:{SERVER_PORT}/bucket", method="PUT"))
"""
_PUT = "import pathlib, sys, runyard.base.storage as s; s.upload(pathlib.Path(sys.argv[1]), sys.argv[2])"


@dataclass(frozen=True)
class Network:
    pid: int  # of the process that holds the namespace

    def command(self, *words):
        """The words, made to run inside. The process keeps its pid, so signals reach it."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, words)]

    def environment(self, env=None):
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_OUTSIDE_SETTINGS) and not name.lower().endswith("_proxy")
        }
        return {**kept, **(env or {})}

    def popen(self, words, env=None, **options):
        return subprocess.Popen(self.command(*words), env=self.environment(env), **options)

    def run(self, words, env=None, check=True, **options):
        done = subprocess.run(
            self.command(*words), env=self.environment(env), capture_output=True, text=True, **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def call(self, function, *arguments, env=None):
        """Run a test file's top-level function inside, in a new Python. Return its standard error."""
        words = [sys.executable, "-c", _CALL, inspect.getfile(function), function.__name__]
        env = {"PYTHONPATH": str(Path(__file__).parents[2]), **(env or {})}
        with self.popen(
            words, env, stdin=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0
        ) as process:
            try:
                errors = process.communicate(pickle.dumps(arguments))[1].decode()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, errors
        return errors


@contextlib.contextmanager
def isolated_network():
    """A new namespace with only a loopback device. Without the right to make one, skip, but never in CI."""
    hold = "unshare --net sh -c 'ip link set lo up && echo up && exec cat' 2>&1"
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    with subprocess.Popen(
        f"exec {hold}", shell=True, env=path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if (reply := holder.stdout.readline().decode().strip()) != "up":
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"needs root, unshare and iproute2: {reply}"
            )
        yield Network(holder.pid)


def client_settings(port=SERVER_PORT):
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "also-made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "STORAGE_EMULATOR_HOST": endpoint,
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
    }


class Bucket:
    """Serves `gs://bucket` or `s3://bucket`. Only the first keeps its files across a kill."""

    def __init__(self, network, scheme, folder):
        self.network, self.scheme, self.folder = network, scheme, folder
        self.url = f"{scheme}://bucket"
        self.env = client_settings()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        server = ["moto.server"]
        if self.scheme == "gs":
            server = [
                "gcp_storage_emulator",
                "--data-dir",
                self.folder,
                "start",
                "--default-bucket",
                "bucket",
            ]
        words = [sys.executable, "-m", *server, "--host", "127.0.0.1", "--port", SERVER_PORT]
        with (self.folder / "log.txt").open("a") as log:
            self._process = self.network.popen(words, self.env, cwd=self.folder, stdout=log, stderr=log)
        try:
            self.network.run([sys.executable, "-c", _AWAIT_SERVER, self.scheme])
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._process.kill()
        self._process.wait()

    def put(self, name, file):
        self.network.run([sys.executable, "-c", _PUT, file, f"{self.url}/{name}"], self.env)


class Relay:
    """Stands between clients and the emulator, inside the namespace, to stop it at an exact byte."""

    def __init__(self):
        self.stopped = threading.Event()
        self._bytes_left, self._on_stop = float("inf"), None
        self._listener = socket.create_server(("127.0.0.1", RELAY_PORT))
        threading.Thread(target=self._accept, daemon=True).start()

    def stop_after(self, size, on_stop=None):
        """Drop every connection once clients have sent `size` more bytes, and until `resume`."""
        self._bytes_left, self._on_stop = size, on_stop

    def resume(self):
        self._bytes_left = float("inf")
        self.stopped.clear()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            server = socket.socket()
            if self.stopped.is_set() or server.connect_ex(("127.0.0.1", SERVER_PORT)):
                client.close()
                server.close()
                continue
            for ends in ((client, server, True), (server, client, False)):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, is_counted):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.stopped.is_set():
                self._bytes_left -= len(data) * is_counted
                if self._bytes_left < 0:
                    if self._on_stop:
                        self._on_stop()
                    self.stopped.set()
                    break
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
