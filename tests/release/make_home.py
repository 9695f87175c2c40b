"""Has runyard 0.1.0 store one of everything, and archives the result. Needs root, and Slurm.

    python tests/release/make_home.py RELEASED_CHECKOUT tests/release/format-1/lab.tar.gz

The runs are made in /mnt/lab, on a private mount and on the test cluster's login host, so that the archive
names nothing of the machine. An archive is never made again: a new format gets a folder of its own.
"""

import importlib
import os
import shutil
import signal
import site
import subprocess
import sys
import tarfile
import time
import venv
from pathlib import Path

LAB = Path("/mnt/lab")
HOME, PROJECT, VENV = LAB / "home", LAB / "project", LAB / "venv"
KEPT = ("home", "pending", "project", "bucket", "pack.tar")
RECORDED_PACKAGES = ("click", "numpy", "optuna", "pydantic", "safetensors", "torch")
HIDE_KERNEL = 'import os; os.uname = lambda f=os.uname: os.uname_result((*f()[:2], "6", *f()[3:]))\n'
VARIABLES = {
    "PATH": f"{VENV}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": str(LAB / "user"),
    "LANG": "C.UTF-8",
    "RUNYARD_QUEUE": str(LAB / "queue"),
}


def install(checkout):
    """Links this Python's packages. Runs record the versions that they find, so most are left without one."""
    venv.create(VENV, symlinks=True)
    (packages,) = VENV.glob("lib/*/site-packages")
    (packages / "runyard").symlink_to(checkout / "src/runyard")
    (packages / "kernel.pth").write_text(HIDE_KERNEL)
    folders = [Path(entry) for entry in sys.path if entry.endswith("site-packages")]
    for path in (path for folder in folders for path in folder.iterdir()):
        is_hidden = path.suffix == ".dist-info" and path.name.split("-")[0] not in RECORDED_PACKAGES
        if not (is_hidden or path.suffix == ".pth" or (packages / path.name).exists()):
            (packages / path.name).symlink_to(path)


def make_project():
    """A git repository with an uncommitted change."""
    shutil.copytree(Path(__file__).with_name("project"), PROJECT, ignore=shutil.ignore_patterns("__*"))
    git = ["git", "-c", "user.name=Lab", "-c", "user.email=lab@example.org"]
    for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], cwd=PROJECT, env=VARIABLES, check=True)
    with (PROJECT / "count.py").open("a") as script:
        script.write('print("counted by the stored code")\n')


def make_runs(cluster):
    def start(*words, home=HOME):
        command = cluster.command("login", VENV / "bin/python", "-P", "-m", "runyard", *words)
        return subprocess.Popen(
            command, cwd=PROJECT, env={**VARIABLES, **cluster.env, "RUNYARD_HOME": str(home)}
        )

    def finish(*words, home=HOME):
        assert start(*words, home=home).wait() == 0, words

    def interrupt(run, sign, *words):
        """Ctrl-C, as soon as the run has written the file `sign`."""
        (LAB / f"hold-{run}").touch()
        process = start(*words)
        while not (HOME / str(run) / sign).exists():
            assert process.poll() is None, words
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130, words

    def at_step_3(run, *words):
        interrupt(run, "output/held", *words)

    saved = "attempt-1/checkpoints/step-{:08}".format
    finish("run", "gpt.yaml")
    interrupt(2, saved(40), "run", "gpt.yaml", f"train.model_dir={LAB}/bucket")
    interrupt(3, saved(40), "run", "gpt.yaml", "parallel.data=2", "parallel.shard=true", "resources.cpus=2")
    finish("fork", 1, "optim.lr=1e-3", "--at", 80)
    finish("run", "line.yaml")
    interrupt(6, saved(20), "run", "line.yaml")
    finish("run", "--", "python", "count.py", "--by", 3)
    at_step_3(8, "run", "count.yaml")
    finish("run", "count.yaml", "by=5", "--on", "small")
    at_step_3(13, "run", "search.yaml")
    finish("tag", 1, "baseline")
    finish("note", 1, "the unbroken run")
    finish("pack", 6, 7, "--with-data", "-o", LAB / "pack.tar")
    # In a home of its own, since a look at a home with an open ticket asks Slurm.
    finish("run", "count.yaml", "by=4", "--on", "closed", "--detach", home=LAB / "pending")
    finish("ls")


def archive(target):
    def without_git(member):
        return None if Path(member.name).name in (".git", "__pycache__") else member

    with tarfile.open(target, "w:gz") as tar:
        for name in KEPT:
            tar.add(LAB / name, name, filter=without_git)


def main(checkout, target):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "lab", LAB.parent], check=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell hands it on as ignored
    install(checkout)
    make_project()
    site.addsitedir(checkout / "tests")
    cluster = importlib.import_module("cluster").Cluster(LAB / "cluster")
    try:
        make_runs(cluster.start("slurm"))
    finally:
        cluster.stop()
    archive(target)


if __name__ == "__main__":
    if sys.argv[1] != "--unshared":
        os.execvp("unshare", ["unshare", "--mount", sys.executable, __file__, "--unshared", *sys.argv[1:]])
    main(*(Path(word).absolute() for word in sys.argv[2:]))
