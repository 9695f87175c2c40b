"""python faulty_ranks.py mpi|gloo|horovod FAULT: eight sums. The last rank goes wrong at the fifth."""

import datetime
import os
import signal
import sys
import time

# With Debian's mpi4py. In the tests' own environment, Lightning would find it and start MPI.
MPI_PYTHON = "/usr/bin/python3"


def join_mpi():
    from array import array

    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def add(values):
        total = array("d", values)
        world.Allreduce(MPI.IN_PLACE, total)
        return total[0]

    return world.rank, world.size, add, world.Barrier


def join_gloo():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))

    def add(values):
        total = torch.tensor(values)
        dist.all_reduce(total)
        return total[0].item()

    return dist.get_rank(), dist.get_world_size(), add, dist.barrier


def join_horovod():
    import horovod.torch as hvd
    import torch

    hvd.init()

    def add(values):
        return hvd.allreduce(torch.tensor(values), name="values", op=hvd.Sum)[0].item()

    return hvd.rank(), hvd.size(), add, hvd.barrier


def main(library, fault):
    rank, size, add, barrier = {"mpi": join_mpi, "gloo": join_gloo, "horovod": join_horovod}[library]()
    for step in range(1, 9):
        print(f"step {step} loss {rank + 1 / step:.3f}")
        due = fault if (rank, step) == (size - 1, 5) else ""
        if due == "sleep":
            time.sleep(600)
        if due == "barrier":
            barrier()
        if due == "raise":
            raise ValueError("a bad batch")
        if due == "leave":
            return
        if due == "exit":
            os._exit(3)
        if due == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        total = add([rank + 1.0] * (8 if due == "size" else 4))
    print(f"sum {total}")


if __name__ == "__main__":
    main(*sys.argv[1:])
