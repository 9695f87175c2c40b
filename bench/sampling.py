"""Cached sampling from GPT-2 117M at batch 1 in float32: runyard beside `generate` of transformers."""

import time
from collections.abc import Callable

import torch
import transformers

from bench.pairs import alternate, show
from runyard.base.processes import usable_cpus
from runyard.nn.architecture import Architecture
from runyard.nn.decoding import generate
from runyard.nn.models.gpt import GPT
from runyard.train.device.hardware import Hardware

_PROMPT, _TOKENS = 8, 64
_CHOICE = {"temperature": 0.8, "top_k": 50}


def report(pairs: int) -> None:
    print(f"Sampling {_TOKENS} tokens from GPT-2 117M, batch 1, fp32", flush=True)
    Hardware("cpu", "fp32", usable_cpus()).activate()
    model = GPT(Architecture()).eval()
    config = transformers.GPT2Config(activation_function="gelu_pytorch_tanh", eos_token_id=None)
    peer, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.arange(_PROMPT)[None]

    def ours(length: int) -> torch.Tensor:
        return generate(model, prompt, length, **_CHOICE)

    def theirs(length: int) -> torch.Tensor:
        return peer.generate(prompt, max_new_tokens=length, do_sample=True, **_CHOICE)[:, _PROMPT:]

    ours(2), theirs(2)
    speeds = alternate(lambda: _speed(ours), lambda: _speed(theirs), pairs)
    size, bandwidth = sum(weight.nbytes for weight in model.parameters()), _bandwidth()
    show("runyard, tokens/s", (own for own, _ in speeds), 1)
    show("transformers, tokens/s", (other for _, other in speeds), 1)
    show("runyard / transformers, speed", (own / other for own, other in speeds))
    shares = (100 * own * size / bandwidth for own, _ in speeds)
    show("runyard, % of memory bandwidth", shares, 0, f"of {bandwidth / 1e9:.1f} GB/s")


def _speed(sample: Callable[[int], torch.Tensor]) -> float:
    started = time.perf_counter()
    return sample(_TOKENS).numel() / (time.perf_counter() - started)


def _bandwidth() -> float:
    """Bytes a second, at best, in adding up far more numbers than the caches hold."""
    numbers, timings = torch.ones(2**27), []
    for _ in range(10):
        started = time.perf_counter()
        numbers.sum()
        timings.append(time.perf_counter() - started)
    return numbers.nbytes / min(timings)
