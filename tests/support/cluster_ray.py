"""Ray on the test cluster: the head on node1 and a worker on node2, with token authentication.

Ray contacts cloud metadata and DNS addresses by itself, so it runs only on these hosts, which have no route
out. Each node claims two CPUs and a GPU that does not exist, and has a resource of its own name.
"""

import contextlib
import json
import secrets
import sys
import time
from pathlib import Path

import psutil

HEAD, WORKER = "node1", "node2"

_CLI = [sys.executable, "-P", "-m", "ray.scripts.scripts"]
_SMALL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is none of Ray's business
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "600",
    "RAY_raylet_start_wait_time_s": "90",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    # A killed node refuses connections at once, so it is found dead in 5 s; a slow one has minutes.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "60000",
    "OMP_NUM_THREADS": "1",
}
_AGENT_PORT = 7003
_PORTS = [
    "--metrics-export-port=7001",
    "--dashboard-agent-grpc-port=7002",
    f"--dashboard-agent-listen-port={_AGENT_PORT}",
    "--runtime-env-agent-port=7004",
]
_COUNT_NODES = f"""
import socket
from runyard.launch.ray.api import RayApi
for host in ("{HEAD}", "{WORKER}"):
    socket.create_connection((host, {_AGENT_PORT})).close()
print(len(RayApi(None).nodes()))
"""


def start(cluster):
    home = cluster.folder / "ray-home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes for a cloud
    (cluster.folder / "ray-token").touch(0o600)
    (cluster.folder / "ray-token").write_text(secrets.token_hex(32))
    head = ["--head", "--port=6379", "--dashboard-host=0.0.0.0", "--disable-usage-stats"]
    _start_node(cluster, HEAD, *head, f"--temp-dir={cluster.folder}/ray")
    start_worker(cluster)
    return _client_variables(cluster)


def start_worker(cluster):
    """Also brings the worker back after `cluster.kill`."""
    _start_node(cluster, WORKER, f"--address={cluster.address(HEAD)}:6379")
    deadline = time.monotonic() + 600
    ask = [sys.executable, "-c", _COUNT_NODES]
    while (said := cluster.run("login", *ask, env=_client_variables(cluster), check=False)).stdout != "2\n":
        assert time.monotonic() < deadline, f"Ray did not come up: {said.stdout}{said.stderr}"
        time.sleep(0.5)


def ray_command(cluster, *words):
    """Ray's own command line, on the login host."""
    return cluster.run("login", *_CLI, *words, env={"HOME": str(cluster.folder / "ray-home")})


def _client_variables(cluster):
    return {
        "RAY_ADDRESS": f"http://{cluster.address(HEAD)}:8265",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(cluster.folder / "ray-token"),
    }


def _start_node(cluster, host, *options):
    env = {**_SMALL, **_client_variables(cluster), "HOME": str(cluster.folder / "ray-home")}
    env |= {"RAY_ADDRESS": "", "RAY_TMPDIR": str(cluster.folder)}
    size = ["--num-cpus=2", "--num-gpus=1", "--memory=4000000000", "--object-store-memory=80000000"]
    place = [f"--node-ip-address={cluster.address(host)}", f"--plasma-directory={cluster.folder}"]
    words = [*_CLI, "start", *options, *size, *place, *_PORTS, f"--resources={json.dumps({host: 8})}"]
    # Older Rays keep a machine's address in one file of the session's folder, which these nodes share.
    if host == WORKER and (address := cluster.folder / "ray/session_latest/node_ip_address.json").exists():
        (own := cluster.folder / "worker-address.json").write_text("{}")
        words = ["unshare", "--mount", "sh", "-c", f'mount --bind {own} {address} && exec "$@"', "-", *words]
    others = set(cluster.processes(host))
    for _ in range(2):  # now and then Ray's own raylet does not come up
        started = cluster.spawn(host, words, env)
        while started.poll() is None and not _announce_agent(started.pid):
            time.sleep(0.2)
        if started.wait() == 0:
            return
        left = set(cluster.processes(host)) - others
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=10)
    logs = [cluster.folder / f"{host}-{Path(words[0]).name}.log"]
    logs += cluster.folder.glob("ray/session_latest/logs/raylet*")
    raise AssertionError("\n".join(log.read_text()[-5000:] for log in logs))


def _announce_agent(starter):
    """A raylet crashes unless its agent writes this file within 15 s, which a busy machine cannot do."""
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(starter).children()
    for child in children:
        with contextlib.suppress(psutil.Error):  # one that has ended must not hide the raylet
            flags = dict(word.partition("=")[::2] for word in child.cmdline())
            if child.name() == "raylet" and "--node_id" in flags:
                name = f"dashboard_agent_listen_port_{flags['--node_id']}"
                draft = Path(flags["--session_dir"], "agent-port.tmp")
                draft.write_text(str(_AGENT_PORT))
                draft.replace(draft.with_name(name))  # the raylet may be reading it
                return True
    return False
