"""One side of bench/llm.py: `runyard CASE` or `trl CASE`. Each line of input starts a step."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RATE = 2e-4


class Clock:
    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter(), time.process_time()

    def elapsed(self) -> tuple[float, float]:
        return time.perf_counter() - self._started[0], time.process_time() - self._started[1]

    def report_and_wait(self, loss: float = 0.0, extra: tuple[float, float] = (0.0, 0.0)) -> None:
        seconds, cpu = self.elapsed()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        reply = {"seconds": seconds + extra[0], "cpu": cpu + extra[1], "peak": peak, "loss": loss}
        print(json.dumps(reply), file=self._replies, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.start()


def runyard(case: dict[str, Any], clock: Clock) -> None:
    from runyard.worker.__main__ import tune_before_torch_loads

    tune_before_torch_loads()
    from runyard.recipes.llm.recipe import LLMRecipe
    from runyard.train.device.hardware import choose_hardware
    from runyard.train.engine.trainer import Trainer
    from runyard.train.setup import open_recipe

    steps = case["steps"]
    settings = {
        "objective": case["objective"],
        "data": case["data"],
        "model": {"lora": {"rank": 16, "dropout": case["dropout"]}},
        "train": {"init_from": MODEL, "batch_size": case["batch"], "precision": "fp32", "device": "cpu"},
    }
    recipe = open_recipe(LLMRecipe, settings, None)
    recipe.prepare()
    samples = [sample for step in range(steps) for sample in recipe.drawn(recipe.draw("train", step))]
    rows = [_row_for_trl(sample, recipe.template) for sample in samples]
    Path(case["scratch"], "rows.json").write_text(json.dumps(rows))
    hardware = choose_hardware(recipe.config.train, int(os.environ.get("OMP_NUM_THREADS", 0)), {})
    hardware.activate()
    trainer = Trainer(recipe, hardware)
    trainer.infer([recipe.draw("train", 0).share(0, case["batch"])], _first_pass(recipe))
    clock.start()
    recipe.before_training(trainer.infer, range(steps))
    seconds, cpu = clock.elapsed() if case["objective"] == "dpo" else (0.0, 0.0)
    clock.report_and_wait()
    for step in range(steps):
        metrics, _ = trainer.step(step, _RATE)
        clock.report_and_wait(float(metrics["train/loss"]), (seconds / steps, cpu / steps))  # the reference


def _first_pass(recipe: Any) -> Any:
    """The trial of packing happens once in a run, so it is kept out of the steps."""
    return lambda draw, model: [{"loss": float(model(recipe.drawn(draw))["loss"])}]


def _row_for_trl(sample: Any, template: Any) -> dict[str, Any]:
    if len(sample) == 1:
        [(ids, trained)] = sample
        return {"input_ids": ids.tolist(), "completion_mask": trained.astype(int).tolist()}
    (prompt, chosen), (_, rejected) = (tokens.last_answer() for tokens in sample)
    texts = {"prompt": prompt, "chosen": chosen[:-1], "rejected": rejected[:-1]}  # TRL adds the end token
    return {name: template.decode(ids) for name, ids in texts.items()}


def trl(case: dict[str, Any], clock: Clock) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Reporter(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            clock.report_and_wait()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            clock.report_and_wait(float(logs["loss"]))

    common = {
        "output_dir": case["scratch"],
        "per_device_train_batch_size": case["micro_batch"],
        "gradient_accumulation_steps": case["batch"] // case["micro_batch"],
        "max_steps": case["steps"],
        "learning_rate": _RATE,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        "max_length": None,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    if case["objective"] == "dpo":
        kind, arguments = trl.DPOTrainer, trl.DPOConfig(**common)
    else:
        kind, arguments = (
            trl.SFTTrainer,
            trl.SFTConfig(padding_free=True, completion_only_loss=True, **common),
        )
    kind(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(json.loads(Path(case["scratch"], "rows.json").read_text())),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=16,
            lora_alpha=32,
            lora_dropout=case["dropout"],
            target_modules="all-linear",
        ),
        callbacks=[Reporter()],
    ).train()


if __name__ == "__main__":
    {"runyard": runyard, "trl": trl}[sys.argv[1]](json.loads(sys.argv[2]), Clock())
