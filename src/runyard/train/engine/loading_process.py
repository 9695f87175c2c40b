"""A forked copy of the trainer that computes what it is asked for, and sends it back through a socket.

PyTorch's DataLoader does not serve. Its workers compute on one thread, which changes sums. It needs /dev/shm.
And when a worker ends, as on the SIGTERM that asks a run to save, it raises wherever the trainer then is.
"""

import contextlib
import ctypes
import gc
import io
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from runyard.base.allocator import disown

_PR_SET_PDEATHSIG = 1
_ALIGNMENT = 64  # of PyTorch's own memory; kernels may add up in another order at another one
_MOST_SPAN = 16  # times a view's own size
_START_SECONDS = 60.0


class Unsendable(Exception):
    """A result that would not arrive exactly as it is."""


class LoadingProcess:
    """Linux only. It is killed when the thread that made it ends."""

    def __init__(self, compute: Callable[[int], Any], changing: Sequence[Tensor]) -> None:
        """The process cannot read the `changing` tensors, whose old values would stay in memory for it."""
        self._socket, theirs = socket.socketpair()
        self._asker = ThreadPoolExecutor(1, "loader")
        parent, threads = os.getpid(), torch.get_num_threads()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with theirs:
            self.pid = os.fork()
            if not self.pid:
                _live(theirs, compute, changing, parent, threads)
        # Pages that the trainer writes before the process has let go of them are copied.
        self._socket.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):  # the first answer will tell
            self._socket.recv(1)
        self._socket.settimeout(None)

    def ask(self, number: int) -> Future[Any]:
        """A thread receives the answer, so that it is there when wanted."""
        return self._asker.submit(self._ask, number)

    def close(self) -> int:
        """Returns its exit code."""
        os.kill(self.pid, signal.SIGKILL)
        self._socket.shutdown(socket.SHUT_RDWR)
        self._asker.shutdown(cancel_futures=True)
        self._socket.close()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def _ask(self, number: int) -> Any:
        _send(self._socket, number)
        answer = _receive(self._socket)
        if isinstance(answer, Unsendable):
            raise answer
        return answer


def _live(
    connection: socket.socket,
    compute: Callable[[int], Any],
    changing: Sequence[Tensor],
    parent: int,
    threads: int,
) -> NoReturn:
    def serve() -> None:
        torch.set_num_threads(threads)
        with contextlib.suppress(EOFError, ConnectionError):
            connection.sendall(b"!")
            while True:
                answer = compute(_receive(connection))
                try:
                    _send(connection, answer)
                except Unsendable as error:
                    _send(connection, error)

    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for number in (signal.SIGINT, signal.SIGTERM):  # the trainer decides when to stop
            signal.signal(number, signal.SIG_IGN)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # if true, it waits for threads that were left behind
        gc.freeze()  # a collection would write to, and so copy, every object
        storages = (tensor.untyped_storage() for tensor in changing)
        disown((storage.data_ptr(), storage.nbytes()) for storage in storages)
        if os.getppid() == parent:
            # On the forked thread, OpenMP would wait for ever for a team that was left behind.
            server = threading.Thread(target=serve)
            server.start()
            server.join()
    finally:
        os._exit(1)


def _send(connection: socket.socket, value: Any) -> None:
    """A count, the sizes of that many parts, and the parts: a pickle, and then its large buffers."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    except Exception as error:  # pickling can raise anything
        raise Unsendable(str(error)) from None
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    connection.sendall(np.array([len(parts), *map(len, parts)], np.int64).data)
    for part in parts:
        connection.sendall(part)
        connection.sendall(bytes(-len(part) % _ALIGNMENT))


def _receive(connection: socket.socket) -> Any:
    (count,) = _read(connection, 8).cast("q")
    sizes = list(_read(connection, 8 * count).cast("q"))
    *starts, end = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    block = _read(connection, end)
    pickled, *buffers = (block[start : start + size] for start, size in zip(starts, sizes, strict=True))
    return pickle.loads(pickled, buffers=buffers)


def _read(connection: socket.socket, size: int) -> memoryview:
    """In one call as a rule, since each has to take Python's lock from the trainer."""
    block = rest = torch.empty(size, dtype=torch.uint8, device="cpu").numpy().data
    while rest:
        if not (received := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return block


class _Pickler(pickle.Pickler):
    """Strides choose kernels, and so the rounding. A view keeps its own, without all that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.flags.forc:
            raise Unsendable("an array inside another value is not contiguous")
        if not isinstance(value, Tensor):
            return NotImplemented
        if type(value) is not Tensor or not value.is_cpu or value.requires_grad:
            raise Unsendable("a tensor is not a plain one on the CPU, without gradients")
        if not value.numel():
            return _empty, (value.dtype, value.shape)
        start = int(value.storage_offset())
        lead = start % (_ALIGNMENT // value.itemsize)
        span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        if span > _MOST_SPAN * max(value.numel(), 2**12):
            raise Unsendable("a tensor is a view of scattered parts of a far larger one")
        content = value.as_strided((lead + span,), (1,), start - lead).view(torch.uint8).numpy()
        return _view, (pickle.PickleBuffer(content.data), value.dtype, value.shape, value.stride(), lead)


def _view(content: memoryview, dtype: torch.dtype, shape: torch.Size, stride: list[int], lead: int) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, stride, lead)


def _empty(dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
