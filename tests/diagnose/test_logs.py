"""The logs here are made up, from the format strings in the programs' sources. See also test_real_logs.py."""

# ruff: noqa: E501

import gzip
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runyard.diagnose import causes, diagnose_logs, reading, symptoms

TRAINING = "".join(f"epoch 1 step {step} loss 2.{step}\n" for step in range(5))


def nccl(host, *messages, pid=7):
    return "".join(f"{host}:{pid}:{pid + 1} [0] NCCL INFO {message}\n" for message in messages)


def warn(message):
    return f"a:7:8 [0] misc/socket.cc:467 NCCL WARN {message}\n"


def host(name, interface, network="Socket", *more):
    return nccl(
        name,
        *more,
        f"Bootstrap : Using {interface}<0>",
        "NET/IB : No device found.",
        f"NET/Socket : Using [0]{interface}<0>",
        f"Using network {network}",
    )


def stage(name, rank, word, ranks=2):
    return nccl(name, f"comm 0x5 rank {rank} nranks {ranks} cudaDev 0 busId 1000 commId 0x9 - Init {word}")


def traceback(error, prefix=""):
    lines = [
        "Traceback (most recent call last):",
        '  File "/work/train.py", line 12, in <module>',
        "    loss.backward()",
        '  File "/env/lib/python3.11/site-packages/torch/_tensor.py", line 625, in backward',
        "    torch.autograd.backward(",
        error,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


A, B = host("a", "eth0:10.0.0.1"), host("b", "eth0:10.0.0.2")
COMPLETE = stage("a", 0, "COMPLETE") + stage("b", 1, "COMPLETE")
GID = (
    "WARNING: There are more than one active ports on host 'b', but the\n"
    "default subnet GID prefix was detected on more than one of these\n"
)
STALL = (
    "[1,0]<stderr>:[W horovod/common/stall_inspector.cc:107] One or more tensors were submitted to be reduced, "
    "gathered or broadcasted by subset of ranks and are waiting for remainder of ranks for more than 60 seconds.\n"
    "[1,0]<stderr>:Missing ranks:\n[1,0]<stderr>:1: [allreduce.a, allreduce.b]\n[1,0]<stderr>:3!: [allreduce.a]\n"
)
RETRY = nccl("a", "socketPollConnect: connect to 10.0.0.2<4001> returned No route to host, retrying (1/34)")
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4001"
DOCKER = host("a", "docker0:172.17.0.1") + host("b", "docker0:172.17.0.1")


def watchdog(rank):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=41, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000)\n"
    )


FAULTS = [
    (causes.SSH, "The authenticity of host 'b (10.0.0.2)' can't be established.\n", ""),
    (causes.SSH, "me@b's password: ", ""),
    (causes.OPENIB, GID + "Creating TensorFlow device (/gpu:0)\n", ""),
    (causes.UNROUTED, DOCKER, "docker0"),
    (causes.UNROUTED, DOCKER + RETRY, "docker0"),
    (causes.UNROUTED, A + B + nccl("b", "NET/Socket : Using [0]eth0:10.0.0.2<0> [1]br-1f:172.18.0.1<0>"), "br-1f"),
    (causes.UNROUTED, "m1:5:6 [0] INFO NET : Using interface flannel.1:10.244.0.0<0>\n", "flannel.1"),
    (causes.UNROUTED, "[a][[1,1],0][btl_tcp_endpoint.c:626] received unexpected process identifier [[1,1],1]", ""),
    (causes.LOOPBACK, host("a", "lo:127.0.0.1") + B, "127.0.0.1"),
    (causes.LOOPBACK, host("a", "eth0:172.17.0.2") + host("b", "eth0:172.17.0.2"), "172.17.0.2"),
    (causes.LOOPBACK, host("a", "ib0:fe80::2%ib0") + host("b", "ib0:fe80::3%ib0"), "fe80::2"),
    (causes.LOOPBACK, "Warning: Unable to resolve hostname to a (local) address. Using the loopback", ""),
    (causes.LOOPBACK, "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error", ""),
    (causes.NO_INTERFACE, warn("Bootstrap : no socket interface found"), ""),
    (causes.NO_INTERFACE, warn("NET/Socket : no interface found"), ""),
    (causes.FIREWALL, A + B + RETRY, ""),
    (causes.FIREWALL, A + B + warn("socketStartConnect: exceeded timeouts (3)"), ""),
    (causes.FIREWALL, warn("socketStartConnect: exceeded retries (20000)"), ""),
    (causes.FIREWALL, warn("x: connect to 10.0.0.2<1> returned y, exceeded error retry count (35)"), ""),
    (causes.FIREWALL, warn("Connect to 10.0.0.2<4001> failed : Connection timed out"), ""),
    (causes.RDMA, warn("NET/IB : Got completion with error 12, opcode 1, len 0, vendor err 129"), ""),
    (causes.RDMA, warn("NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0"), ""),
    (causes.RDMA, warn("NET/IB: Got completion from peer b<1> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=x"), ""),
    (causes.ENVIRONMENT, host("a", "eth0:10.0.0.1", "IB") + B, "a uses IB and b uses Socket"),
    (causes.ENVIRONMENT, nccl("a", "NCCL_IB_DISABLE set by environment to 1.") + A + B, "not set on b"),
    (causes.ENVIRONMENT, "bash: orted: command not found\nORTE was unable to reliably start one or more daemons.", ""),
    (causes.VERSIONS, f"{A}NCCL version 2.18.3+cuda12.1\n{B}NCCL version 2.21.5+cuda12.4\n", "2.18.3 and 2.21.5"),
    (causes.VERSIONS, warn("Mismatched NCCL version detected : rank 0 version 22304 rank 1 version 22403"), ""),
    (causes.WORLD_SIZE, warn("Bootstrap Root : mismatch in rank count from procs 4 : 8"), ""),
    (causes.WORLD_SIZE, warn("Bootstrap Root : mismatch in info from procs, nranks 4 vs 8"), ""),
    (causes.UNEVEN, A + B + COMPLETE + TRAINING + STALL, "waited for ranks 1 and 3"),
    (causes.UNEVEN, "by subset of ranks and are waiting\nStalled ops: grad_0 [missing ranks: 2, 5]\n", "ranks 2 and 5"),
    (causes.UNEVEN, stage("a", 0, "COMPLETE", 3) + watchdog(0) + watchdog(1) + CLOSED, "Suspect rank 2"),
    (causes.UNEVEN, watchdog(0) + "[1]:\n  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 9)\n", "Suspect rank 1"),
    (causes.UNEVEN, "[Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier in 500 ms", "ranks 1 and 2"),
    (causes.MISMATCH, warn("NET/Socket : message truncated : receiving 1024 bytes instead of 512"), ""),
    (causes.MISMATCH, warn("NET/IB : req 0/1 tag 0 peer b<1> collective mismatch error, local size 4"), ""),
    (causes.PEER_DIED, warn("socketProgress: Connection closed by remote peer b<4001>"), ""),
    (causes.PEER_DIED, TRAINING + traceback(CLOSED, "[rank0]: ") + watchdog(2), ""),
    (causes.DUPLICATE_GPU, warn("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"), ""),
    (causes.DUPLICATE_GPU, warn("Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI"), ""),
    (causes.SHARED_MEMORY, warn("Error: failed to extend /dev/shm/nccl-x to 9637892 bytes"), ""),
    (causes.SHARED_MEMORY, "RuntimeError: unable to write to file </torch_1_2>: No space left on device", ""),
    (causes.LOCKED_MEMORY, warn("Call to ibv_reg_mr failed with error Cannot allocate memory"), ""),
    (causes.PCI, nccl("a", "HINT: In many cases this error occurs when ACS is enabled which would break"), ""),
    (causes.GPU_MEMORY, traceback("torch.OutOfMemoryError: CUDA out of memory.", "[rank3]: ") + CLOSED, "rank 3"),
    (causes.HOST_MEMORY, "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.\nfailed (exitcode: -9)", ""),
    (causes.KILLED, CLOSED + "\nmpirun noticed that process rank 1 with PID 9 on node b exited on signal 9 (Killed).", ""),
    (causes.CRASHED, "Root Cause (first observed failure):\n[0]:\n  exitcode  : -11 (pid: 9)\n", ""),
    (causes.DISK_FULL, traceback("OSError: [Errno 28] No space left on device"), ""),
    (causes.NAN, TRAINING + "{'loss': nan, 'epoch': 0.5}\n" * 5, ""),
    (causes.TIME_LIMIT, "slurmstepd: error: *** JOB 5 ON a CANCELLED AT 2024-01-01T00:00:00 DUE TO TIME LIMIT ***", ""),
]  # fmt: skip

HEALTHY = {
    "cut off in set-up": A + B + stage("a", 0, "START"),
    "complete": A + B + COMPLETE + TRAINING,
    "one host on loopback": host("a", "lo:127.0.0.1") + nccl("a", "Bootstrap : Using lo:127.0.0.1<0>", pid=9),
    "docker0 on one host that connected": host("a", "docker0:172.17.0.1") + stage("a", 0, "COMPLETE"),
    "docker0 listed, but InfiniBand in use": host("a", "ib0:10.0.0.1", "IB")
    + nccl("a", "NET/Socket : Using [0]ib0:10.0.0.1<0> [1]docker0:172.17.0.1<0>"),
    "routed subnets": A + host("b", "eth0:192.168.5.2"),
    "a retry that got through": A + B + RETRY + COMPLETE,
    "a host whose log stops before its variables": A
    + nccl("a", "NCCL_P2P_DISABLE set by environment to 1.")
    + nccl("b", "Bootstrap : Using eth0:10.0.0.2<0>"),
    "a variable whose value differs": host("a", "eth0:10.0.0.1", "IB", "NCCL_IB_HCA set by environment to x")
    + host("b", "eth1:10.0.0.2", "IB", "NCCL_IB_HCA set by environment to y"),
    "the GID warning, then NCCL": GID + A + B,
    "the GID warning, then training": GID + TRAINING,
    "a host key that was accepted": "The authenticity of host 'b' can't be established.\n" + TRAINING,
    "a stall that ended": STALL + TRAINING,
    "a search for the batch size": traceback("torch.OutOfMemoryError: CUDA out of memory.") + TRAINING,
    "a handled exception": traceback("ConnectionError: the tracker is away") + TRAINING,
    "an exception in a destructor": "Exception ignored in: <function x>\n" + traceback("AttributeError: y"),
    "an overflow that was skipped": "step 3 loss nan\n" + TRAINING,
    "NCCL's goodbye": A + B + COMPLETE + nccl("a", "[Service thread] Connection closed by localRank 0"),
    "words that only look alike": "loss: nanoGPT\nloss information\ngrad_norm=inf\ntimeout=600 errors=0\n",
    "empty": "",
}


@pytest.fixture
def diagnose(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(*logs):
        paths = [tmp_path.joinpath(f"{at}.log").relative_to(tmp_path) for at in range(len(logs))]
        for path, log in zip(paths, logs, strict=True):
            path.write_bytes(log if isinstance(log, bytes) else log.encode())
        return diagnose_logs(paths)

    return read


@pytest.mark.parametrize(("cause", "log", "detail"), FAULTS, ids=[f"{at}" for at in range(len(FAULTS))])
def test_each_fault_is_the_one_finding(diagnose, cause, log, detail):
    (found,) = diagnose(log).findings
    assert found.cause.startswith(cause.text) and detail in found.cause and found.remedy == cause.remedy
    for item in found.evidence.split("\n"):
        _, number, text = item.split(":", 2)
        assert log.split("\n")[int(number) - 1].strip() == text.strip()


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_log_draws_no_alarm(diagnose, name):
    assert diagnose(HEALTHY[name]).findings == []


def test_the_healthy_log_of_two_machines_is_described(runyard, shared):
    path = shared / "facts/nccl-two-hosts.log"
    assert runyard.json("why", path)["findings"] == []
    said = " ".join(runyard("why", path).stdout.split())
    assert said.startswith("No fault is visible; the log ends early.")
    for fact in (
        "NCCL 2.0.5, CUDA 8.0",
        "4 processes on m12 and m13",
        "eth2 (172.23.233.75)",
        "transport IB",
    ):
        assert fact in said


def test_different_networks_warn_until_a_connection_fails(diagnose):
    log = HEALTHY["routed subnets"]
    assert any("10.0.0.1 and 192.168.5.2" in note for note in diagnose(log).notes)
    assert [found.remedy for found in diagnose(log + RETRY).findings] == [
        causes.LOOPBACK.remedy,
        causes.FIREWALL.remedy,
    ]


def test_the_logs_of_two_hosts_are_compared(diagnose):
    (found,) = diagnose(host("a", "eth0:10.0.0.1", "IB"), B).findings
    assert [line[:7] for line in found.evidence.split("\n")] == ["0.log:4", "1.log:4"]


@pytest.mark.parametrize("prefix", ["[rank{}]: ", "[1,{}]<stderr>:", " {}: ", "12:00:01 [rank{}]: "])
def test_the_first_exception_is_told_from_its_echoes(diagnose, prefix):
    own, echo = traceback("KeyError: 'lr'", prefix.format(1)), traceback(CLOSED, prefix.format(0))
    mixed = "".join(a + b for a, b in zip(echo.splitlines(True), own.splitlines(True), strict=True))
    relayed = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    (found,) = diagnose(mixed + relayed).findings
    assert found.cause == "An exception on rank 1: KeyError: 'lr'"
    assert "/work/train.py:12" in found.remedy and "loss.backward()" in found.evidence


def test_of_chained_exceptions_the_last_and_the_first_are_named(diagnose):
    log = (
        traceback("KeyError: 'a'") + "\nDuring handling of the above exception...\n\n" + traceback("Stop: b")
    )
    assert [found.cause for found in diagnose(log).findings] == [
        "An exception: Stop: b. It began with KeyError: 'a'"
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("NCCL INFO", "\x1b[32mNCCL\x1b[0m INFO").encode(),
        lambda text: b"\0" * 9000 + text.encode() + b"\xff\xfe caf\xe9",
    ],
)
def test_how_a_log_was_saved_changes_nothing(diagnose, save):
    assert diagnose(save(DOCKER + RETRY)) == diagnose(DOCKER + RETRY)


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["a needle b", "needle needle", "hay", "", "x" * 40, "bar\rneedle"]), max_size=40
    ),
    st.integers(45, 200),
)
def test_blocks_of_any_size_find_the_same_lines(tmp_path_factory, lines, block):
    path = tmp_path_factory.getbasetemp() / "blocks.log"
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "BLOCK", block)
        patch.setattr(reading, "_AHEAD", 50)
        reader = reading.LogReader(path, "log")
        found = [(place.line.number, place.line.text) for place in reader.search(["needle"])]
    shown = [(at, line.rpartition("\r")[2]) for at, line in enumerate(lines, 1)]
    assert found == [(at, line) for at, line in shown if "needle" in line]
    assert all((line.number, line.text) in shown for line in reader.tail[1:])


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from([*sorted(symptoms.WORDS), A, traceback("E: x"), "\n", "[rank1]: ", "9" * 5000]))
)
def test_no_mixture_of_messages_breaks_it(tmp_path_factory, parts):
    path = tmp_path_factory.getbasetemp() / "mixture.log"
    path.write_text("".join(parts))
    assert all(found.cause and found.evidence and found.remedy for found in diagnose_logs([path]).findings)


@pytest.mark.slow
@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_huge_log_takes_little_memory(tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(reading, "BLOCK", 1 << 17)
    path = tmp_path / "huge.log"
    path.write_text("start\n" + f"the model is training{line_end}" * 400_000 + warn("Duplicate GPU detected"))
    tracemalloc.start()
    (found,) = diagnose_logs([path]).findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.cause == causes.DUPLICATE_GPU.text and peak < path.stat().st_size / 4
    assert f":{400_002 if line_end.strip(' ') else 2}: " in found.evidence
    assert "Duplicate GPU" in found.evidence


def test_secrets_and_control_characters_in_a_log_are_not_shown(runyard):
    token = "hf_" + "aB3" * 12
    runyard.write("job.log", traceback(f"ValueError: bad token {token} \x1b]0;title\x07"))
    said = runyard("why", "job.log").stdout
    assert "ValueError: bad token" in said and token not in said and "\x1b" not in said


@pytest.mark.slow
def test_standard_input_and_what_is_not_a_log(runyard):
    (found,) = runyard.json("why", "-", input=STALL)["findings"]
    assert list(found) == ["cause", "evidence", "remedy"] and found["evidence"].startswith("stdin:1: ")
    (runyard.project / "model.bin").write_bytes(bytes(range(256)) * 20)
    (runyard.project / "cut.gz").write_bytes(gzip.compress(STALL.encode())[:-20])
    assert "not a text log" in runyard.refuses("why", "model.bin")
    assert "cannot be unpacked" in runyard.refuses("why", "cut.gz")
    assert "no file missing.log" in runyard.refuses("why", "missing.log")
    assert "is a folder" in runyard.refuses("why", ".")


def test_an_exception_that_other_words_follow_is_quoted_after_them(diagnose):
    (found,) = diagnose(traceback("ModuleNotFoundError: No module named 'apex'") + "no data\n").findings
    assert found.cause.startswith("Its last words were: no data. Before them came an exception: Module")


def test_a_handled_exception_does_not_hide_a_later_lack_of_memory(diagnose):
    log = traceback("ImportError: apex") + "loading\n" + traceback("RuntimeError: CUDA out of memory.")
    assert [found.cause for found in diagnose(log).findings] == [causes.GPU_MEMORY.text]


@pytest.mark.parametrize("tag", ["[rank1]: ", "[1,1]<stderr>:"])
@pytest.mark.parametrize("at", range(6))
def test_a_traceback_is_read_through_an_unfinished_line_of_another_rank(diagnose, tag, at):
    lines = traceback("KeyError: 'lr'", tag).splitlines(True)
    lines[at] = f"[1,0]<stdout>:loss{lines[at]}" if "<" in tag else f"loss{lines[at]}"
    assert [found.cause for found in diagnose("".join(lines)).findings] == [
        "An exception on rank 1: KeyError: 'lr'"
    ]


def test_an_exception_that_mpirun_tagged_piece_by_piece_is_read(diagnose):
    tag = "[1,1]<stderr>:"
    (found,) = diagnose(traceback(f"KeyError{tag}: {tag}'lr'{tag}", tag)).findings
    assert found.cause == "An exception on rank 1: KeyError: 'lr'"


def test_other_ranks_training_does_not_show_that_a_rank_got_past_its_exception(diagnose):
    others = "".join(f"[rank1]: {line}" for line in TRAINING.splitlines(True))
    (found,) = diagnose(traceback("KeyError: 'lr'", "[rank0]: ") + others).findings
    assert found.cause == "An exception on rank 0: KeyError: 'lr'"
