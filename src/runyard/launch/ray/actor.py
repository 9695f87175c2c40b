"""The Ray actor that holds one node's share of a run and starts its supervisor.

It is sent by value and uses only Ray and the standard library, so Ray's own Python need not have runyard.
"""

import os
import subprocess
import threading

import ray

# Its input closes when the actor dies, however it dies. The supervisor then saves and ends the job.
_GUARD = 'read verdict || kill -TERM "$0"'
_NOT_INHERITED = (b"OMP_NUM_THREADS", b"RAY_JOB_CONFIG_JSON_ENV_VAR", b"RUNYARD_ORDERS_KEY")


class NodeRunner:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._is_stopped = False

    def place(self) -> tuple[str, list[str]]:
        """This node's name, and the GPUs that Ray has given the run on it."""
        return os.uname().nodename, [str(gpu) for gpu in ray.get_gpu_ids()]

    def supervise(self, command: list[str], env: dict[bytes, bytes], home: str, output: str) -> str:
        """Returns, when the supervisor has ended, what went wrong with it, if anything."""
        inherited = {name: value for name, value in os.environb.items() if name not in _NOT_INHERITED}
        try:
            with self._lock, open(output, "ab") as faults:
                if self._is_stopped:
                    return ""
                self._supervisor = subprocess.Popen(
                    command,
                    env=inherited | env,
                    cwd=home,
                    stdin=subprocess.DEVNULL,
                    stdout=faults,
                    stderr=faults,
                    start_new_session=True,
                )
        except OSError as error:
            return f"could not start its supervisor: {error}. Every node needs that at the same path"
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._supervisor.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        code = self._supervisor.wait()
        guard.communicate(b"over\n")
        return f"its supervisor exited with code {code}" if code else ""

    def send(self, number: int) -> None:
        with self._lock:
            self._is_stopped = True
            if self._supervisor is not None:
                self._supervisor.send_signal(number)
