import compileall
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from runyard.launch.ssh import installation

from support import Runyard, cluster_slurm, cluster_ssh
from support import cluster as script
from support.cluster_fixtures import require


class Laptop(Runyard):
    """The command line of the laptop's user, with the targets `big` (Slurm) and `box` (a workstation)."""

    def __init__(self, folder, cluster):
        super().__init__(folder, folder / "cache")
        self.cluster, self.folder = cluster, folder
        self.site = cluster_ssh.site(cluster)
        (folder / "bin").mkdir()
        kept = {
            name: value for name, value in self.env.items() if name.startswith(("RUNYARD_", "XDG_CONFIG"))
        }
        self.env = {
            **kept,
            "PATH": f"{folder / 'bin'}:{self.env['PATH']}",
            "HOME": str(cluster_ssh.laptop(cluster)),
            "USER": cluster_ssh.USER,
            "XDG_RUNTIME_DIR": str(cluster_ssh.laptop(cluster)),
        }
        self.target()

    def target(self, **settings):
        both = {
            "ssh": "big",
            "folder": "~/it's here",
            "sync_interval": 0.5,
            "python": sys.executable,
            **settings,
        }
        both = {key: value for key, value in both.items() if value is not None}
        targets = {
            "big": {"backend": "slurm", "poll_interval": 0.5, **both},
            "box": {"backend": "local", **both},
        }
        self.write("runyard.yaml", json.dumps({"targets": targets}))

    def command(self, *arguments):
        cluster_ssh.give(self.folder)
        return cluster_ssh.as_user(self.cluster, "laptop", *super().command(*arguments))

    def far_home(self):
        (record,) = self.home.glob("remotes/*/remote.json")
        return Path(json.loads(record.read_text())["base"], "runs")

    def there(self, name, text):
        """A file of the user's on the cluster."""
        path = self.site / self.folder.name / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        cluster_ssh.give(self.site / self.folder.name)
        return path


@pytest.fixture(scope="session")
def site():
    require(*cluster_slurm.PROGRAMS, *cluster_ssh.PROGRAMS)
    compileall.compile_dir(installation.PACKAGE, quiet=1)  # which the user may not do
    with tempfile.TemporaryDirectory(prefix="cluster") as folder:
        words = ["sh", "-c", 'read line; exec "$@"', "-", sys.executable, script.__file__, "stop", folder]
        with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True):
            yield script.Cluster(folder).start("ssh", "slurm")


@pytest.fixture
def laptop(site):
    driver = Laptop(Path(tempfile.mkdtemp(prefix="work", dir=cluster_ssh.laptop(site))), site)
    yield driver
    site.run("login", "scancel", f"--user={cluster_ssh.USER}")
    driver.close()
