"""Several processes on one node."""

import json
import shutil

import pytest
from launch.ranked import REDUCING, attempts_of

from support import is_alive

PRINTS_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
OWN_TO_A_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE")


@pytest.mark.slow
def test_each_rank_has_the_variables_that_torchrun_gives(runyard):
    runyard.write("show.py", PRINTS_VARIABLES)
    plain = json.loads(runyard("run", "--", "python", "show.py").stdout)
    logs = runyard.project.parent / "torchrun"
    torchrun = f"torchrun --nproc-per-node=2 --redirects=1 --log-dir={logs} --master-port=$MASTER_PORT"
    runyard("run", "resources.processes=1", "--", "sh", "-c", f"{torchrun} --master-addr=127.0.0.1 show.py")
    runyard("run", "resources.processes=2", "--", "python", "show.py")
    for rank in (0, 1):
        theirs = json.loads(next(logs.rglob(f"{rank}/stdout.log")).read_text())
        ours = json.loads(runyard("logs", "3", "--rank", rank).stdout)
        names = {name for name in theirs.keys() - plain.keys() if "RANK" in name or "WORLD" in name}
        names -= {"NODE_RANK"}  # Lightning's, which torchrun only passes on
        names |= {"ROLE_NAME", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"}
        assert len(names) == 11
        assert {name: ours[name] for name in names} == {name: theirs[name] for name in names}
        assert all(ours[name] for name in OWN_TO_A_LAUNCH)


@pytest.mark.slow
def test_an_unchanged_script_listens_on_loopback_and_its_first_failure_is_the_one_named(runyard):
    runyard.write("train.py", REDUCING)
    job = ["resources.processes=2", "retries=2", "--", "python", "train.py", "raise", "leave", "none"]
    printed = runyard("run", *job, env={"GLOO_SOCKET_IFNAME": "the-submitters"}).stdout
    assert "sum 2.0" in printed and "[rank 1] ValueError: a bad batch" in printed
    raised, left, last = attempts_of(runyard)
    assert all("listens on 127.0.0.1\n" in last.log_of(rank).read_text() for rank in (0, 1))
    incident = raised.incident()
    assert (incident.kind, incident.suspects, incident.ranks[0].step) == ("exit", [1], 5)
    assert raised.outcome().reason.startswith("rank 1 on ")
    assert left.incident().suspects == [1] and "rank 1 is gone" in left.outcome().reason


@pytest.mark.slow
def test_an_echo_that_comes_first_is_not_blamed_and_every_rank_is_stopped(runyard, tmp_path):
    script = f"""
        case $RANK in
          0) until [ -s {tmp_path}/bystander ]; do sleep 0.02; done
             echo $$ > {tmp_path}/echo; echo '[gloo/pair.cc] Connection closed by peer'; exit 1;;
          1) echo $$ > {tmp_path}/bystander; exec sleep 600;;
          2) until [ -s {tmp_path}/echo ] && [ ! -e /proc/$(cat {tmp_path}/echo) ]; do sleep 0.02; done
             echo the download: Connection reset by peer; exit 7;;
        esac
    """
    runyard.write("job.sh", script)
    said = runyard("run", "resources.processes=3", "--", "sh", "job.sh", code=1).stderr
    assert "rank 2 on" in said and runyard.json("show", "1")["exit_code"] == 7
    assert attempts_of(runyard)[0].incident().evidence == ["the download: Connection reset by peer"]
    assert not is_alive(int((tmp_path / "bystander").read_text()))


@pytest.mark.slow
def test_logs_shows_one_rank_or_all_without_secrets(runyard):
    command = ["sh", "-c", 'echo "I am $RANK, $HF_TOKEN"; printf "loss=$RANK"']
    runyard("run", "resources.processes=2", "--", *command, env={"HF_TOKEN": "hf_madeUpForThisTest1234"})
    assert runyard("logs", "1", "-r", "1", "-n", "1").stdout == "loss=1"
    lines = runyard("logs", "1", "--rank", "all").stdout.splitlines()
    assert [line.partition(",")[0] for line in lines] == [
        "[rank 0] I am 0",
        "[rank 0] loss=0",
        "[rank 1] I am 1",
        "[rank 1] loss=1",
    ]
    assert "madeUp" not in "".join(lines)
    assert runyard.json("show", "1")["metrics"]["loss"] == 0
    assert "ranks 0 to 1" in runyard.refuses("logs", "1", "--rank", "2")


@pytest.mark.slow
def test_a_rank_may_finish_long_before_another(runyard, tmp_path):
    script = f"""
        [ $RANK = 1 ] && echo $$ > {tmp_path}/pid && exit
        until [ -s {tmp_path}/pid ] && [ ! -e /proc/$(cat {tmp_path}/pid) ]; do sleep 0.02; done
        sleep 0.5; echo saved
    """
    runyard("run", "resources.processes=2", "--", "sh", "-c", script)
    assert runyard("logs", "1").stdout == "saved\n"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_without_a_launcher_the_command_runs_once_and_its_mpirun_finds_the_slots(runyard):
    job = ["resources.launcher=none", "resources.processes=3", "--", "sh", "-c"]
    command = "echo once ${RANK-unranked}; mpirun --allow-run-as-root printenv OMPI_COMM_WORLD_RANK"
    assert sorted(runyard("run", *job, command).stdout.splitlines()) == ["0", "1", "2", "once unranked"]
    assert "is for commands" in runyard.refuses("run", "gpt2-tiny", "resources.launcher=none")
