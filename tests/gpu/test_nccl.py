"""Each layout on two ranks with NCCL, beside one process. With one GPU, both ranks share it."""

import pytest
import torch
from train.training import prose, stored

from runyard.store import checkpoints
from runyard.train.weights.files import read_tensors

# NCCL refuses two ranks on one GPU of one host, so each claims a host of its own and they talk by loopback.
SHARING = """
import os

from runyard.recipes.gpt2.recipe import GPT2Recipe as GPT

if "RANK" in os.environ and os.environ["SHARES_A_GPU"]:
    os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=os.environ["RANK"])
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
"""
JOB = """--recipe sharing:GPT data.train=book.txt data.tokenizer=chars model.layers=2 model.width=128
    model.heads=2 model.context=64 train.steps=8 train.batch_size=8 train.checkpoint_every=4 optim.name=sgd
    optim.lr=0.1 resources.cpus=2""".split()


def weights_of(runyard, number, at="last"):
    files = sorted(checkpoints.choose(stored(runyard, number), at).path.glob("model*.safetensors"))
    return torch.cat([tensor.flatten() for _, tensor in sorted(dict(read_tensors(files)).items())])


@pytest.mark.parametrize("layout", ["parallel.data=2", "parallel.shard=true", "parallel.stages=[1,1]"])
def test_two_ranks_train_as_one_does_and_continue_exactly(runyard, device, layout):
    runyard.write("book.txt", prose(3000))
    runyard.write("sharing.py", SHARING)
    shares = torch.cuda.device_count() == 1
    runyard.env |= {"SHARES_A_GPU": "yes", "CUDA_VISIBLE_DEVICES": "0,1"} if shares else {"SHARES_A_GPU": ""}
    runyard("run", *JOB, f"train.device={device}")
    runyard(
        "run",
        *JOB,
        f"train.device={device}",
        layout,
        f"resources.{'gpus' if device == 'cuda' else 'processes'}=2",
    )
    assert "Rank 1 of 2" in runyard("logs", 2, "--rank", 1).stdout
    alone, moved = weights_of(runyard, 1), weights_of(runyard, 1) - weights_of(runyard, 1, "4")
    assert (weights_of(runyard, 2) - alone).norm() < 0.1 * moved.norm()
    runyard("fork", 2, "--at", 4)
    assert torch.equal(weights_of(runyard, 3), weights_of(runyard, 2))
