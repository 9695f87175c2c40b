"""A peer for GPT-2's step: Hugging Face Trainer at its best settings, uncompiled. Takes TOKENS CASE."""

import itertools
import json
import sys
import time

import numpy as np
import torch
import transformers


class Clock(transformers.TrainerCallback):
    def __init__(self, steps: int) -> None:
        self.steps, self.times = steps, [time.perf_counter()]

    def on_step_end(self, _: object, state: transformers.TrainerState, *__: object, **___: object) -> None:
        if state.global_step % self.steps == 0:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())


def main(path: str, settings: str) -> None:
    case = json.loads(settings)
    shape, on_gpu = case["model"], case["device"] == "cuda"
    ids = torch.from_numpy(np.fromfile(path, np.uint16).astype(np.int64))
    windows = [{"input_ids": window, "labels": window} for window in ids.split(shape["context"])[:-1]]
    config = transformers.GPT2Config(
        vocab_size=shape["vocab_size"],
        n_positions=shape["context"],
        n_layer=shape["layers"],
        n_embd=shape["width"],
        n_head=shape["heads"],
        activation_function="gelu_pytorch_tanh",  # the default's formula, as one kernel
        attn_implementation="sdpa",
        use_cache=False,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    )
    arguments = transformers.TrainingArguments(
        output_dir="trainer",
        max_steps=case["steps"] * case["intervals"],
        per_device_train_batch_size=case["peer_micro_batch"],
        gradient_accumulation_steps=case["batch"] // case["peer_micro_batch"],
        learning_rate=3e-4,
        weight_decay=0.1,
        optim="adamw_torch_fused",
        use_cpu=not on_gpu,
        bf16=case["precision"] == "bf16",
        tf32=on_gpu or None,
        logging_nan_inf_filter=False,  # it waits for the GPU after each pass
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    with torch.device(case["device"]):
        model = transformers.GPT2LMHeadModel(config)
    clock = Clock(case["steps"])
    transformers.Trainer(model, arguments, train_dataset=windows, callbacks=[clock]).train()
    tokens = case["steps"] * case["batch"] * shape["context"]
    memory = {"gpu/memory_gb": torch.cuda.max_memory_reserved() / 1e9} if on_gpu else {}
    intervals = itertools.pairwise(clock.times)
    print(json.dumps([{"tokens_per_s": tokens / (end - start), **memory} for start, end in intervals]))


if __name__ == "__main__":
    main(*sys.argv[1:])
