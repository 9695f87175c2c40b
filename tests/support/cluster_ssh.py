"""A laptop outside the test cluster, which reaches the login host's sshd only through a jump host.

Both sides belong to an ordinary user, who exists only on these hosts, and neither side sees the other's disk.
The hosts' view of the machine changes for that, so this engine needs a cluster of its own, and starts first.
"""

import importlib.metadata
import os
import shlex
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

import runyard

from support import wait_until
from support.cluster import HOSTS, OUTSIDE

PROGRAMS = ("ssh", "sshd", "ssh-keygen", "rsync", "setpriv", "nft")
USER, UID = "ada", 60077
PASSPHRASE = "open sesame"

_SSHD = """
HostKey {keys}/host
AuthorizedKeysFile {keys}/authorized
PidFile none
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes no
PrintMotd no
"""
_CLIENT = """
Host big
    IdentityFile ~/.ssh/plain
Host guarded
    IdentityFile ~/.ssh/guarded
    HostKeyAlias guarded
    Port 23
Host stranger
    IdentityFile ~/.ssh/unknown
    Port 24
Host big guarded stranger
    HostName login
    ProxyJump jump
Host jump
    IdentityFile ~/.ssh/plain
Host *
    IdentitiesOnly yes
    KexAlgorithms curve25519-sha256
"""


def start(cluster, **_):
    folder = cluster.folder
    folder.chmod(0o755)
    pids = {host: cluster.add_host(host) for host in OUTSIDE}
    _wire(cluster, pids)
    for host in (*HOSTS, *OUTSIDE):
        _add_user(cluster, host)
    keys, own = folder / "keys", laptop(cluster) / ".ssh"
    for path in (keys, own):
        path.mkdir()
    for path, passphrase in {
        keys / "host": "",
        own / "plain": "",
        own / "unknown": "",
        own / "guarded": PASSPHRASE,
    }.items():
        subprocess.run(
            ["ssh-keygen", "-q", "-a", "1", "-t", "ed25519", "-N", passphrase, "-f", path], check=True
        )
    (keys / "authorized").write_text((own / "plain.pub").read_text() + (own / "guarded.pub").read_text())
    (keys / "sshd_config").write_text(_SSHD.format(keys=keys))
    (own / "config").write_text(_CLIENT)
    (own / "known_hosts").write_text(f"jump,login,guarded,[login]:24 {(keys / 'host.pub').read_text()}")
    (site(cluster) / ".profile").write_text(_profile(cluster))
    for path in (laptop(cluster), site(cluster)):
        give(path)
    for host in ("jump", "login"):
        cluster.run(host, "sh", "-c", "mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd")
        ports = ["-p22", "-p23", "-p24"]
        cluster.spawn(host, [shutil.which("sshd"), "-D", "-e", *ports, "-f", keys / "sshd_config"])
        wait_until(lambda log=folder / f"{host}-sshd.log": log.read_text().count("listening on 0.0.0.0") == 3)
    return {}


def laptop(cluster):
    """The user's folder on the laptop."""
    return cluster.folder / "laptop" / USER


def site(cluster):
    """The user's folder on the login host and the nodes."""
    return cluster.folder / "site" / USER


def as_user(cluster, host, *words):
    return cluster.command(host, "setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", *words)


def give(folder):
    """Make what root has written the user's."""
    subprocess.run(["chown", "-hR", "--from=0", f"{UID}:{UID}", folder], capture_output=True)


def stock(cluster, requirements):
    """Let uv on the cluster find these, as wheels made from what is installed here. There is no index."""
    waiting, seen = list(map(Requirement, requirements)), set()
    while waiting:
        package = importlib.metadata.distribution(waiting.pop().name)
        if package.name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or [])
            waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            kept = (file for file in package.files if file.parts[0] != ".." and file.suffix != ".pyc")
            files = {str(file): file.read_binary() for file in kept if file.name != "RECORD"}
            add_wheel(cluster, package.name, package.version, files)


def add_wheel(cluster, name, version, files):
    stem = f"{name.replace('-', '_')}-{version}"
    info = next(
        (path.split("/")[0] for path in files if path.endswith(".dist-info/METADATA")), f"{stem}.dist-info"
    )
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **files,
    }
    with zipfile.ZipFile(cluster.folder / "wheels" / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
        wheel.writestr(f"{info}/RECORD", "".join(f'"{path}",,\n' for path in (*files, f"{info}/RECORD")))


def _profile(cluster):
    """A login shell that greets, as those of real sites do."""
    programs, wheels = cluster.folder / "programs", cluster.folder / "wheels"
    for path in (programs, wheels):
        path.mkdir()
    (programs / "uv").symlink_to(Path(sys.executable).parent / "uv")
    (programs / "python3").symlink_to(os.path.realpath(sys.executable))
    (site(cluster) / "uv.toml").write_text(f'no-index = true\nfind-links = ["{wheels}"]\noffline = true\n')
    variables = {
        "UV_CONFIG_FILE": site(cluster) / "uv.toml",
        "SLURM_CONF": cluster.folder / "slurm" / "slurm.conf",
        "RUNYARD_QUEUE": site(cluster) / "queue",
    }
    exports = "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items())
    return f"echo Welcome to the test cluster\nPATH={programs}:$PATH\n{exports}"


def _wire(cluster, pids):
    commands = {
        "login": [
            f"link add jump type veth peer name eth0 netns {pids['jump']}",
            "link set jump master eth0 up",
        ],
        "jump": [
            f"address add {cluster.address('jump')}/24 dev eth0",
            "link set eth0 up",
            f"link add eth1 type veth peer name eth0 netns {pids['laptop']}",
            "address add 10.78.0.1/24 dev eth1",
            "link set eth1 up",
        ],
        "laptop": [
            f"address add {cluster.address('laptop')}/24 dev eth0",
            "link set eth0 up",
            f"route add {cluster.address('jump')} via 10.78.0.1",
        ],
    }
    for host, lines in commands.items():
        cluster.run(host, "ip", "-batch", "-", input="\n".join([*lines, ""]))


def _add_user(cluster, host):
    """In the host's own mounts: the user, the tests' Python, and none of the other side's disk."""
    for folder in (laptop(cluster), site(cluster)):
        folder.mkdir(parents=True, exist_ok=True)
    own, other = (laptop, site) if host == "laptop" else (site, laptop)
    lines = [f"mount -t tmpfs -o mode=555 none {other(cluster).parent}"]
    entries = {"passwd": f"{USER}:*:{UID}:{UID}::{own(cluster)}:/bin/bash\n", "group": f"{USER}:x:{UID}:\n"}
    for name, entry in entries.items():
        (copy := cluster.folder / f"{host}-{name}").write_text(Path("/etc", name).read_text() + entry)
        lines.append(f"mount --bind {copy} /etc/{name}")
    needed = {
        Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(runyard.__file__).parents[2])
    }
    closed = {path: top for path in sorted(needed) if (top := _closed_above(path))}
    for number, path in enumerate(closed):
        lines.append(f"mount --mkdir --bind {path} {cluster.folder}/held/{number}")
    lines += [f"mount -t tmpfs -o mode=755 none {top}" for top in set(closed.values())]
    for number, path in enumerate(closed):
        lines.append(f"mkdir -p {path} && mount --bind {cluster.folder}/held/{number} {path}")
    cluster.run(host, "sh", "-ec", "\n".join(lines), cwd="/")


def _closed_above(path):
    return next((top for top in reversed(path.parents) if not top.stat().st_mode & stat.S_IXOTH), None)
