"""Apptainer runs for real, on images made of this machine's shell. The others' arguments go to stand-ins."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from runyard.launch.host.survey import Space
from runyard.launch.job.containers import runtimes

from support import wait_until

SECRET = "made-up-secret-123"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if not shutil.which("apptainer"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs apptainer")
    folder = tmp_path_factory.mktemp("image")
    for name in ("sh", "cat", "sleep", "env"):
        program = shutil.which(name)
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
        for source, target in [
            (program, f"/bin/{name}"),
            (program, f"/usr/bin/{name}"),
            *zip(libraries, libraries, strict=True),
        ]:
            (copy := folder / target[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    (folder / "inside").write_text("the image's file\n")
    return folder


def docker_archive(root, path):
    def add(archive, name, content):
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))

    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.add(root, ".")
    digest = f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"
    config = {
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [digest]},
        "config": {"Env": ["OWN=image"]},
    }
    config["architecture"] = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    with tarfile.open(path, "w") as archive:
        add(archive, "layer.tar", layer.getvalue())
        add(archive, "config.json", json.dumps(config).encode())
        manifest = [{"Config": "config.json", "RepoTags": ["tiny:1"], "Layers": ["layer.tar"]}]
        add(archive, "manifest.json", json.dumps(manifest).encode())


def with_target(runyard, runtime, options="[]"):
    runyard.write(
        "runyard.yaml",
        f"targets: {{box: {{backend: local, container: {runtime}, container_options: {options}}}}}",
    )


@pytest.mark.slow
def test_apptainer_runs_a_fetched_image_with_mounts_variables_and_a_clean_stop(runyard, root, tmp_path):
    with_target(runyard, "apptainer", "[--userns]")
    docker_archive(root, archive := tmp_path / "tiny.tar")
    (data := tmp_path / 'a, "b": c').mkdir()
    (data / "file").write_text("mounted\n")
    job = {
        "image": f"docker-archive:{archive}",
        "command": "trap 'sleep 1; cat /inside > $RUNYARD_OUTPUT/saved; exit' TERM; "
        'cat /inside /data/set/file /key; echo; echo "$OWN $WORDS $STRAY." {text}; '
        "(echo no > /data/set/new) || echo refused; echo ready; sleep 600 & wait",
        "config": {"text": "it's $HOME"},
        "env": {"WORDS": "$(echo x) `y`"},
        "mounts": {"/data/set": str(data), "/key": {"secret": "HF_TOKEN"}},
    }
    runyard.write("job.json", json.dumps(job))
    env = {"OWN": "host", "STRAY": "host", "HF_TOKEN": SECRET, "APPTAINER_CACHEDIR": str(tmp_path / "layers")}
    assert "is not used" not in runyard("run", "job.json", "--on", "box", "--detach", env=env).stderr
    archive.unlink()  # as a registry is out of a compute node's reach
    wait_until(
        lambda: "ready" in runyard("logs", "1").stdout or runyard.statuses() == ["failed"], interval=0.3
    )
    runyard("cancel", "1")
    log = runyard("logs", "1").stdout
    assert "the image's file\nmounted\n<secret:HF_TOKEN>\nimage $(echo x) `y` . it's $HOME\n" in log
    assert "refused" in log and not (data / "new").exists()
    assert (runyard.home / "1/output/saved").read_text() == "the image's file\n"


@pytest.mark.slow
def test_apptainer_takes_a_folder_and_names_an_image_that_cannot_be_had(runyard, root):
    with_target(runyard, "apptainer", "[--userns]")
    runyard.write("job.yaml", f"{{image: {root}, command: [sh, -c, 'cat /inside; exit 7']}}")
    runyard("run", "job.yaml", "--on", "box", code=1)
    assert runyard.json("show", "1")["exit_code"] == 7
    assert "the image's file" in runyard("logs", "1").stdout
    assert "gone.sif does not exist" in runyard.refuses("run", "job.yaml", "--on", "box", "image=gone.sif")
    refusal = runyard.refuses("run", "job.yaml", "--on", "box", "image=docker-archive:gone.tar")
    assert "could not fetch the image" in refusal


@pytest.mark.slow
def test_a_job_in_a_container_reads_data_in_place_and_changes_no_original(runyard, root):
    with_target(runyard, "apptainer", "[--userns]")
    runyard.write(".gitignore", "out/")
    models = [runyard.write(name, "mine\n" * 500_000) for name in ("out/model.pt", "../results/model.pt")]
    runyard.write(
        "t.sh",
        """
        for folder in out ../results cache; do
            test $folder = cache || { read word < $folder/model.pt; echo $word; echo no > $folder/model.pt; }
            echo new > $folder/new.txt
        done
        """,
    )
    runyard.write("job.yaml", f"{{image: {root}, command: [sh, t.sh], shared: cache}}")
    assert runyard("run", "job.yaml", "--on", "box").stdout.split().count("mine") == 2
    for model in models:
        assert model.read_text() == "mine\n" * 500_000 and not model.with_name("new.txt").exists()
    assert (runyard.home / "1/work/results/new.txt").exists() and (runyard.project / "cache/new.txt").exists()


def test_a_job_in_a_container_sees_the_recorded_code_at_the_projects_own_path(runyard, root):
    with_target(runyard, "apptainer", "[--userns]")
    runyard.write("t.sh", f". {runyard.write('env.sh', 'echo old')}")
    runyard.write("job.yaml", f"{{image: {root}, command: [sh, t.sh]}}")
    runyard("run", "job.yaml", "--on", "box")
    runyard.write("env.sh", "echo new")
    assert runyard("fork", "1").stdout.split()[-1] == "old"


@pytest.mark.slow
def test_in_a_container_no_path_leaves_a_linked_folder_for_the_originals_links(runyard, root):
    with_target(runyard, "apptainer", "[--userns]")
    runyard.write(".gitignore", "out/")
    model = runyard.write("out/model.pt", "mine\n" * 500_000)
    runyard.write(".cache/CACHEDIR.TAG", "")  # which is linked whole
    runyard.write("notes/labels.txt", "cat\n")
    for name in ("latest", "out/latest", "../latest"):
        (runyard.project / name).symlink_to(model)
    for number in range(400):  # so many that their folder is mounted whole
        image = runyard.write(f"../disk/images/{number}.jpg", "picture\n")
        (runyard.project / f"out/{number}.jpg").symlink_to(image)
    runyard.write(
        "t.sh",
        """
        cat .cache/../notes/labels.txt out/399.jpg && echo new > .cache/../notes/new.txt || exit
        for link in latest out/latest ../latest; do echo no > .cache/../$link; done
        ! echo lost > .cache/../lost.txt
        """,
    )
    runyard.write("job.yaml", f"{{image: {root}, command: [sh, t.sh]}}")
    assert "cat\npicture\n" in runyard("run", "job.yaml", "--on", "box").stdout
    assert model.stat().st_size == 2_500_000
    assert [file["path"] for file in runyard.json("files", 1)] == ["notes/new.txt"]


# As `docker run --init`: the first process of a PID namespace, with whose end the kernel kills the rest.
DOCKER = """
import os, signal, subprocess, sys

words = sys.argv[1:]
if words[0] == "run":
    if os.getpid() != 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.execvp("unshare", ["unshare", "-cpf", "--mount-proc", "--kill-child", sys.executable, *sys.argv])
    send = os.killpg if "TINI_KILL_PROCESS_GROUP=1" in words else os.kill
    signal.signal(signal.SIGTERM, lambda number, _: send(command.pid, number))
    env = {**os.environ, "PATH": os.environ["RUNYARD_IMAGES_PATH"]}
    command = subprocess.Popen(words[words.index("--") + 2 :], env=env, process_group=0)
    while (ended := os.wait())[0] != command.pid:
        pass
    os._exit(os.waitstatus_to_exitcode(ended[1]))
"""


@pytest.fixture
def in_docker(runyard):
    """Runs a script in an image that has a shell, and perhaps Python."""
    if subprocess.run(["env", "unshare", "-cpf", "--mount-proc", "true"]).returncode:
        pytest.skip("needs PID namespaces")
    with_target(runyard, "docker")
    (docker := runyard.write("../bin/docker", f"#!{sys.executable} -IS{DOCKER}")).chmod(0o755)
    (programs := docker.parent / "image").mkdir()
    for name in ("sh", "sleep"):
        (programs / name).symlink_to(shutil.which(name))
    runyard.env |= {"PATH": f"{docker.parent}:{runyard.env['PATH']}", "RUNYARD_IMAGES_PATH": str(programs)}

    def run(script, *settings, has_python=True):
        if has_python:
            (programs / "python3").symlink_to(os.path.realpath(sys.executable))
        runyard.write("start.sh", script)
        words = ["--on", "box", "image=tiny:1", *settings, "--", "sh", "start.sh"]
        return runyard.json("run", *words, code=None)[0]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("code", "status"), [(0, "done"), (5, "failed")])
def test_in_docker_a_background_trainer_is_waited_for_and_its_ending_counts(in_docker, code, status):
    run = in_docker(f"(sleep 1; echo loss=2; exit {code}) &")
    assert (run["status"], run["exit_code"], run["metrics"].get("loss")) == (status, code, 2)


@pytest.mark.slow
@pytest.mark.parametrize("has_python", [True, False])
def test_in_docker_a_process_that_has_to_be_killed_fails_the_run(runyard, in_docker, has_python):
    run = in_docker("sleep 600 & sleep 0.3", "env.RUNYARD_GRACE=0.3", has_python=has_python)
    (found,) = runyard.json("why", "1")["findings"]
    assert run["status"] == "failed" and "left `sleep" in found["cause"] and "`wait`" in found["remedy"]


@pytest.mark.slow
def test_in_docker_an_image_without_python_ends_as_its_command_does(in_docker):
    assert in_docker("sleep 0.1 & wait", has_python=False)["status"] == "done"


@pytest.mark.slow
def test_apptainer_with_its_own_process_ids_kills_nothing_in_silence(runyard, root):
    with_target(runyard, "apptainer", "[--userns, --pid]")
    runyard.write("job.yaml", f"{{image: {root}, command: [sh, -c, 'sleep 600 & sleep 0.3']}}")
    runyard("run", "job.yaml", "--on", "box", code=1)
    assert "left `sleep`" in runyard("why", "1").stdout


@pytest.mark.slow
def test_a_container_takes_a_crowd_of_folders_with_links_and_guards_where_they_end(runyard, root):
    with_target(runyard, "apptainer", "[--userns]")
    runyard.write(".gitignore", "old/")
    logs = [runyard.write(f"logs/{number}.log", "mine") for number in range(700)]
    for number, log in enumerate(logs):  # as W&B leaves them
        for name in "abcd":
            runyard.write(f"old/{number}/files/{name}.bin", "\0text\n" * 500)
        (runyard.project / f"old/{number}/core.log").symlink_to(log)
    runyard.write(
        "t.sh", "for run in old/*; do echo no > $run/files/../core.log; done; cat old/9/files/a.bin"
    )
    runyard.write("job.yaml", f"{{image: {root}, command: [sh, t.sh]}}")
    assert runyard("run", "job.yaml", "--on", "box").stdout.count("text") == 500
    assert {log.read_text() for log in logs} == {"mine"}


@pytest.mark.slow
def test_more_mounts_than_a_runtime_takes_are_refused(runyard):
    with_target(runyard, "docker")
    runyard.write(".gitignore", "*.pt")
    for number in range(1500):
        with (runyard.project / f"{number}.pt").open("wb") as file:
            file.truncate(2 << 20)
    (runyard.project / "latest").symlink_to(runyard.project / "0.pt")
    said = runyard("run", "--on", "box", "image=tiny:1", "--", "true", code=1).stdout
    assert f"links lead out of {runyard.project}," in said and "--in-place" in said


def test_without_a_runtime_the_job_runs_here_and_says_so(runyard):
    runyard.write("job.yaml", "{image: example/none:1, command: 'true'}")
    assert "example/none:1 is not used" in runyard("run", "job.yaml").stderr


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        ("docker", ["--gpus", '"device=GPU-c,GPU-d"', "memlock=-1:-1", "HF_TOKEN", "localhost:1/tiny:1"]),
        (
            "podman",
            ["nvidia.com/gpu=GPU-c", "nvidia.com/gpu=GPU-d", "--ulimit", "HF_TOKEN", "localhost:1/tiny:1"],
        ),
    ],
)
def test_docker_and_podman_get_gpus_and_mounts_but_no_secret(runyard, tmp_path, runtime, expected):
    with_target(runyard, runtime)
    calls = tmp_path / "calls"
    stand_in = runyard.write(
        f"../bin/{runtime}", f'#!/bin/sh\nprintf "%s\\n" "$@" >> {calls}\n[ "$1" != ps ] || echo left\n'
    )
    stand_in.chmod(0o755)
    uuids = '#!/bin/sh\ncase $1 in *uuid) echo "2, GPU-c"; echo "3, GPU-d";; esac\n'
    runyard.write("../bin/nvidia-smi", uuids).chmod(0o755)
    (tmp_path / "data").mkdir()
    job = {"image": "localhost:1/tiny:1", "command": ["train", "a b"], "mounts": {"/data": "../data"}}
    runyard.write("job.yaml", json.dumps({**job, "env": {"DB_PASSWORD": f"{SECRET}-<run:id>"}}))
    path = f"{stand_in.parent}:{runyard.env['PATH']}"
    env = {"PATH": path, "HF_TOKEN": SECRET, "CUDA_VISIBLE_DEVICES": "2,3", "SLURM_JOB_ID": "1"}
    runyard("run", "job.yaml", "--on", "box", env=env)
    said = calls.read_text()
    assert set(expected) <= set(said.splitlines())
    assert "\ntrain\na b\n" in said
    assert f"\ntype=bind,source={tmp_path}/data,destination=/data,readonly\n" in said
    assert SECRET not in said
    assert said.endswith("rm\n--force\nleft\n")


def test_on_nfs_the_user_and_not_dockers_root_enters_the_closed_working_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(runtimes, "space_at", lambda path: Space(str(path), "nfs4", 0))
    (cwd := tmp_path / "a $b").mkdir()
    container = runtimes.Container("tiny:1", ["pwd"], cwd, [], [], "owner", [], False)
    words = runtimes.RUNTIMES["docker"].arguments(container, {})
    assert words[words.index("--workdir") + 1] == "/"
    assert subprocess.check_output(words[words.index("tiny:1") + 1 :], cwd="/", text=True) == f"{cwd}\n"


@pytest.mark.slow
def test_pyxis_runs_the_image_as_a_step_on_this_node(on_slurm, tmp_path):
    """Slurm here has no Pyxis, so a stand-in starts the step without its image."""
    calls = tmp_path / "calls"
    script = f"""
        #!/bin/sh
        case "$*" in *--container-image*) printf "%s\\n" "$@" > {calls}
            for word; do shift; case $word in --container-*) ;; *) set -- "$@" "$word";; esac; done;; esac
        exec {shutil.which("srun")} "$@"
        """
    (stand_in := on_slurm.write("../bin/srun", script)).chmod(0o755)
    (tmp_path / "data").mkdir()
    packed = {"poll_interval": 0.5, "container": "pyxis", "runs_per_job": 2, "runs_at_once": 2}
    on_slurm.write("runyard.yaml", json.dumps({"targets": {"slurm": packed}}))
    saving = """trap 'sleep 0.5; touch "$RUNYARD_OUTPUT/saved"; exit' TERM
        echo {x} $CUDA_VISIBLE_DEVICES $SLURM_NTASKS > "$RUNYARD_OUTPUT/seen"; sleep 1000 & wait"""
    job = {"image": "localhost:1/tiny:1", "command": saving, "mounts": {"/data": "../data"}}
    on_slurm.write("job.yaml", json.dumps(job))
    words = ["job.yaml", "resources.gpus=1", "--sweep", "x=a,b", "--on", "slurm", "--detach"]
    on_slurm("run", *words, env={"PATH": f"{stand_in.parent}:{on_slurm.env['PATH']}"})
    seen = [on_slurm.home / f"{run}/output/seen" for run in (1, 2)]
    wait_until(lambda: all(path.exists() and path.read_text() for path in seen), interval=0.1)
    assert [path.read_text() for path in seen] == ["a 0\n", "b 1\n"]
    on_slurm("cancel", "s1")
    assert all(path.with_name("saved").exists() for path in seen)
    said = calls.read_text()
    assert "\n--container-image=localhost:1#tiny:1\n" in said
    assert re.search(
        rf"--nodelist=node[12]\n.*--container-mounts=\S*{tmp_path}/data:/data:ro", said, re.DOTALL
    )
    job["command"] = "(sleep 1; echo loss=2) &"  # Slurm kills what a step leaves
    on_slurm.write("job.yaml", json.dumps(job))
    path = f"{stand_in.parent}:{on_slurm.env['PATH']}"
    assert "loss=2" in on_slurm("run", "job.yaml", "--on", "slurm", env={"PATH": path}).stdout
