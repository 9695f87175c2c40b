"""The peer for the 117M step: Hugging Face Trainer at its best CPU settings. Takes TEXT STEPS PRECISION."""

import itertools
import json
import sys
import time
from pathlib import Path

import torch
import transformers

CONTEXT = 1024


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())


def main(text: str, steps: str, precision: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    ids = torch.tensor(tokenizer(Path(text).read_text()[:100_000]).input_ids)
    windows = [{"input_ids": window, "labels": window} for window in ids.split(CONTEXT)[:-1]]
    config = transformers.GPT2Config(
        activation_function="gelu_pytorch_tanh",  # the default's formula, as one kernel
        attn_implementation="sdpa",
        use_cache=False,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    )
    arguments = transformers.TrainingArguments(
        output_dir="trainer",
        max_steps=int(steps),
        per_device_train_batch_size=1,
        learning_rate=3e-4,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=precision == "bf16",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    clock = Clock()
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=windows, callbacks=[clock]).train()
    print(
        json.dumps(
            [{"tokens_per_s": CONTEXT / (end - start)} for start, end in itertools.pairwise(clock.times)]
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
