"""The test cluster for pytest. Each process of a test run starts one when a test first asks for it."""

import os
import subprocess
import sys
import tempfile

import pytest

from support import Runyard, cluster_slurm
from support import cluster as script


class OnCluster(Runyard):
    """Drives the command line from the cluster's login host. Start the engine first."""

    def __init__(self, folder, cluster):
        super().__init__(folder, folder / "cache")
        self.cluster = cluster
        self.env = {**cluster.environment(self.env), "XDG_CONFIG_HOME": str(folder / "config")}

    def command(self, *arguments):
        return self.cluster.command("login", *super().command(*arguments))


def require(*programs):
    if reason := script.obstacle(*programs):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def cluster():
    """The bare hosts. `cluster.start("slurm")` adds an engine."""
    require()
    with tempfile.TemporaryDirectory(prefix="cluster") as folder:  # short, since sockets go in it
        # Its input closes when pytest ends, however it ends.
        words = ["sh", "-c", 'read line; exec "$@"', "-", sys.executable, script.__file__, "stop", folder]
        with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True):
            yield script.Cluster(folder).start()


@pytest.fixture
def on_slurm(cluster, tmp_path):
    """As `runyard`, on a Slurm whose queue is empty."""
    require(*cluster_slurm.PROGRAMS)
    driver = OnCluster(tmp_path, cluster.start("slurm"))
    driver.write("runyard.yaml", "targets: {slurm: {poll_interval: 0.5}}")
    yield driver
    cluster.run("login", "scancel", "--me")
    driver.close()
