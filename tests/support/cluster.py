"""The test cluster: a login host and two nodes on this machine, with Slurm and Ray. Needs root.

    PYTHONPATH=tests python -m support.cluster start FOLDER --slurm --ray
    PYTHONPATH=tests python -m support.cluster run FOLDER -- runyard run job.yaml --on slurm
    PYTHONPATH=tests python -m support.cluster stop FOLDER

Each host has its own network, name and /etc/hosts, and no route out. All else of a cluster is in its folder,
so several can run at once, and a Slurm or Ray that is set up on the machine is not touched.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

HOSTS = ("login", "node1", "node2")
NODES = HOSTS[1:]
OUTSIDE = ("jump", "laptop")  # the engine `ssh` adds these
ENGINES = ("slurm", "ray")  # cluster_NAME.py has start(cluster, **options), which returns variables

_BECOME_HOST = """
echo "$0" > /proc/sys/kernel/hostname && mount --bind "$1/hosts" /etc/hosts && ip link set lo up &&
echo ready && exec sleep infinity > /dev/null
"""
# Entering a mount namespace forgets the working folder.
_ENTER = 'exec nsenter --target "$0" --net --uts --mount --wdns="$PWD" -- "$@"'
_MACHINES_OWN = ("SLURM_", "SBATCH_", "SQUEUE_", "SRUN_", "SCANCEL_", "RAY_")


def obstacle(*programs):
    """Why no cluster with these programs can start here, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the test cluster needs root on Linux, for its network namespaces"
    if missing := [name for name in ("ip", "nsenter", "unshare", *programs) if not shutil.which(name)]:
        return f"the test cluster needs {', '.join(missing)}; .ci/run installs them"
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        return "this machine does not allow new namespaces"
    return None


class Cluster:
    hosts = HOSTS

    def __init__(self, folder):
        """The cluster that is in the folder, if one has been started there."""
        self.folder = Path(folder).absolute()
        self._path = self.folder / "cluster.json"
        self._state = json.loads(self._path.read_text()) if self._path.exists() else _no_state()

    def start(self, *engines, **options):
        """Start the hosts and these engines, unless they are up already."""
        if not self._state["holders"]:
            self._make_hosts()
        for engine in engines:
            if engine not in self._state["engines"]:
                self._state["env"] |= importlib.import_module(f"support.cluster_{engine}").start(
                    self, **options
                )
                self._state["engines"].append(engine)
                self._save()
        return self

    def stop(self):
        for host in list(self._state["holders"]):
            self.kill(host)
            if holder := self._holder(host):
                holder.kill()
        self._path.unlink(missing_ok=True)
        self._state = _no_state()

    @property
    def env(self):
        """The variables by which a client finds the engines."""
        return dict(self._state["env"])

    def environment(self, base=None):
        """`base` or this process's variables, pointing at this cluster and no other, and at no proxy."""
        kept = {
            name: value
            for name, value in (os.environ if base is None else base).items()
            if not name.startswith(_MACHINES_OWN) and not name.lower().endswith("_proxy")
        }
        return {**kept, **self.env}

    @staticmethod
    def address(host):
        """On the interface eth0."""
        return "10.78.0.2" if host == "laptop" else f"10.77.0.{(*HOSTS, *OUTSIDE).index(host) + 10}"

    def command(self, host, *words):
        """The words, made to run on a host. The process keeps its pid, so signals reach it."""
        return ["sh", "-c", _ENTER, str(self._state["holders"][host][0]), *map(str, words)]

    def run(self, host, *words, check=True, env=None, **options):
        env = {**self.environment(), **(env or {})}
        done = subprocess.run(self.command(host, *words), env=env, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, f"{words} on {host}: {done.stdout}{done.stderr}"
        return done

    def spawn(self, host, words, env=None):
        """Start a daemon, whose output goes to HOST-PROGRAM.log in the folder."""
        with (self.folder / f"{host}-{Path(words[0]).name}.log").open("ab") as log:
            return subprocess.Popen(
                self.command(host, *words),
                env={**self.environment(), **(env or {})},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def processes(self, host):
        """All that is running on the host."""
        if (holder := self._holder(host)) is None:
            return []
        network = _network_of(holder)
        return [one for one in psutil.process_iter() if one != holder and _network_of(one) == network]

    def kill(self, host):
        """End all that runs on the host, as a power cut would. Its network stays."""
        while found := sorted(self.processes(host), key=_depth):
            for process in found:  # so that none sees another end
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            for process in reversed(found):  # a parent's death would wake its children with SIGHUP
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.05)

    @contextlib.contextmanager
    def cut(self, host, other):
        """Drop all packets between two hosts."""
        rules = f"""table inet cut {{
            chain input {{ type filter hook input priority 0; ip saddr {self.address(other)} drop; }}
            chain output {{ type filter hook output priority 0; ip daddr {self.address(other)} drop; }}
        }}\n"""
        self.run(host, "nft", "--file", "-", input=rules)
        try:
            yield
        finally:
            self.run(host, "nft", "delete", "table", "inet", "cut")

    def add_host(self, host):
        """With no interface yet. Returns the pid by which `ip` knows its network."""
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", _BECOME_HOST, host, self.folder],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with holder.stdout:
            assert (said := holder.stdout.readline()) == b"ready\n", said
        self._state["holders"][host] = [holder.pid, _born(psutil.Process(holder.pid))]
        self._save()
        return holder.pid

    def _make_hosts(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        names = "".join(f"{self.address(host)} {host}\n" for host in (*HOSTS, *OUTSIDE))
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        for host in HOSTS:
            self.add_host(host)
        switch = ["link add eth0 type bridge"]
        for node in NODES:
            switch.append(f"link add {node} type veth peer name eth0 netns {self._holder(node).pid}")
            switch.append(f"link set {node} master eth0 up")
        for host in HOSTS:
            own = [f"address add {self.address(host)}/24 dev eth0", "link set eth0 up", ""]
            self.run(host, "ip", "-batch", "-", input="\n".join(own if host in NODES else switch + own))

    def _holder(self, host):
        """The process that keeps the host's namespaces, and never a later one with its pid."""
        pid, born = self._state["holders"][host]
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            is_same = abs(_born(process) - born) < 1.5 and process.name() in ("sh", "sleep")
            if is_same and _network_of(process) not in (None, _network_of(psutil.Process(1))):
                return process
        return None

    def _save(self):
        self._path.write_text(json.dumps(self._state))


def _no_state():
    return {"holders": {}, "engines": [], "env": {}}


def _born(process):
    return process.create_time() - psutil.boot_time()


def _depth(process):
    try:
        return len(process.parents())
    except psutil.NoSuchProcess:
        return 0


def _network_of(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/net")
    except OSError:  # it has ended
        return None


def main():
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["start", "run", "stop"])
    parser.add_argument("folder")
    parser.add_argument(
        "--host", choices=(*HOSTS, *OUTSIDE), default="login", help="where `run` runs its command"
    )
    for engine in ENGINES:
        parser.add_argument(f"--{engine}", action="store_true", help="start this engine (default: both)")
    arguments = parser.parse_args(sys.argv[1:split])
    cluster = Cluster(arguments.folder)
    if arguments.action == "stop":
        cluster.stop()
    elif arguments.action == "run":
        if not (cluster.folder / "cluster.json").exists():
            sys.exit(f"no cluster has been started in {cluster.folder}")
        command = cluster.command(arguments.host, *(sys.argv[split + 1 :] or ["bash"]))
        os.execvpe(command[0], command, cluster.environment())
    elif reason := obstacle():
        sys.exit(reason)
    else:
        cluster.start(*[engine for engine in ENGINES if getattr(arguments, engine)] or ENGINES)


if __name__ == "__main__":
    main()
