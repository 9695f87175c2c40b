"""Trainer, TRL, Lightning and Keras: their rows against their own records, and resuming with no set-up."""

import csv
import json

import pytest
from launch.slurm.on_slurm import attempts, job_of, slurm

from runyard.store.run import Run
from runyard.store.sources import declared_goal

from support import wait_until

pytestmark = pytest.mark.slow


def merged(rows):
    steps = {}
    for row in rows:
        steps.setdefault(row["step"], {}).update(row)
    return [steps[step] for step in sorted(steps)]


def written(runyard, name):
    return json.loads((runyard.home / "1/work/project" / name).read_text())


def test_trl_reporting_through_three_other_libraries_is_recorded_once(no_route):
    runyard = no_route
    runyard.write(
        "train.py",
        """
        import json, datasets, tokenizers, transformers, trl, wandb
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"e": 0, "a": 1, "b": 2}, "e"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="e", pad_token="e")
        config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1, n_positions=8)
        data = datasets.Dataset.from_dict({"input_ids": [[1, 2, 1, 0]] * 8})
        class Own(transformers.TrainerCallback):
            def on_log(self, args, state, control, **_):
                wandb.log({"own": state.global_step})
        settings = trl.SFTConfig(
            "out", max_steps=6, logging_steps=2, eval_strategy="steps", eval_steps=3, save_strategy="no",
            use_cpu=True, bf16=False, report_to=["wandb", "tensorboard", "mlflow"],
            metric_for_best_model="mean_token_accuracy", greater_is_better=True,
        )
        trainer = trl.SFTTrainer(
            transformers.GPT2LMHeadModel(config), settings, train_dataset=data, eval_dataset=data,
            processing_class=tokenizer, callbacks=[Own()],
        )
        trainer.train()
        json.dump(trainer.state.log_history, open("own.json", "w"))
        """,
    )
    env = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": "file:mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    runyard("run", "--", "python", "train.py", env=env)
    own = [{**row, "own": row["step"]} for row in merged(written(runyard, "own.json"))]
    assert [row["step"] for row in own] == [2, 3, 4, 6]
    sources = runyard.json("metrics", "1", "--sources")
    assert sources == {
        name: "wandb" if name == "own" else "transformers" for row in own for name in row if name != "step"
    }
    assert runyard.json("metrics", "1") == own
    assert declared_goal(Run(runyard.home / "1"), "eval_mean_token_accuracy") == "maximize"
    assert "runyard: warning" not in runyard("logs", "1").stdout


# Attempt 1 waits at step 7, past the checkpoints of steps 3 and 6. Its second training is a reference.
TRAINER = """
    import json, os, time, torch, transformers
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(2, 1)
        def forward(self, x, labels):
            return {"loss": (self.line(x).squeeze(1) - labels).square().mean()}
    class Pause(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            print("begins", state.global_step + 1, "in", args.output_dir)
            if state.global_step == 7 and os.environ["RUNYARD_ATTEMPT"].endswith("-1"):
                open("paused", "w").close()
                time.sleep(600)
    for folder, saving in (("out", "steps"), ("again", "no")):
        torch.manual_seed(0)
        data = [{"x": torch.randn(2), "labels": float(n)} for n in range(8)]
        settings = transformers.TrainingArguments(
            folder, max_steps=10, logging_steps=1, save_steps=3, save_strategy=saving, learning_rate=0.1,
            per_device_train_batch_size=2, use_cpu=True, report_to=[], disable_tqdm=True,
        )
        transformers.Trainer(Model(), settings, train_dataset=data, callbacks=[Pause()]).train()
"""


def check_the_curve(runyard, first_redone):
    rows = runyard.json("metrics", "1", "loss")
    assert [row["step"] for row in rows] == list(range(1, 21))
    assert [row["loss"] for row in rows[:10]] == [row["loss"] for row in rows[10:]]
    log = (runyard.home / "1/attempt-2/log.txt").read_text()
    begun = [int(line.split()[1]) for line in log.splitlines() if line.endswith(" in out")]
    assert begun == list(range(first_redone, 11))


def test_a_cancelled_trainer_goes_on_from_its_newest_whole_checkpoint(no_route):
    runyard = no_route
    runyard.write("train.py", TRAINER)
    runyard("run", "--detach", "--", "sh", "-c", 'python train.py "--at=$(date +%N)"')
    project = runyard.home / "1/work/project"
    wait_until((project / "paused").exists, interval=0.2)
    runyard("cancel", "1")
    runyard("wait", "1", code=None)
    (project / "out/checkpoint-6/optimizer.pt").write_bytes(b"cut")
    (project / "out/checkpoint-9").mkdir()
    runyard("resume", "1")
    check_the_curve(runyard, 4)
    assert (project / "paused").exists()


def test_a_trainer_goes_on_after_a_requeue_on_slurm(on_slurm):
    on_slurm.write("train.py", TRAINER)
    on_slurm("run", "--on", "slurm", "--detach", "--", "python", "train.py")
    wait_until((on_slurm.home / "1/work/project/paused").exists, timeout=300, interval=0.2)
    job = job_of(on_slurm)
    wait_until(lambda: "Requeue=1" in slurm(on_slurm, "scontrol", "show", "job", job), interval=0.5)
    slurm(on_slurm, "scontrol", "requeue", job)
    on_slurm("wait", "1")
    assert [status for status, _ in attempts(on_slurm, 1)] == ["interrupted", "done"]
    check_the_curve(on_slurm, 7)


LIGHTNING = """
    import functools, os, signal, torch
    import lightning.pytorch as pl
    class Model(pl.LightningModule):
        def __init__(self, rate, optimizer):
            super().__init__()
            self.save_hyperparameters()
            self.line = torch.nn.Linear(2, 1)
        def training_step(self, batch, _):
            if self.global_step == 9 and os.environ["RUNYARD_ATTEMPT"].endswith("-1"):
                os.kill(int(os.environ["RUNYARD_SUPERVISOR"]), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            self.log("loss", loss := self.line(batch).square().mean(), prog_bar=True)
            return loss
        def validation_step(self, batch, _):
            self.log("val/wer", float(abs(self.current_epoch - 1)))
        def configure_optimizers(self):
            return self.hparams.optimizer(self.parameters(), lr=self.hparams.rate)
    for name in ("first", "again"):
        torch.manual_seed(0)
        data = torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=2)
        best = pl.callbacks.ModelCheckpoint(monitor="val/wer", mode="min")
        trainer = pl.Trainer(
            max_epochs=4, log_every_n_steps=1, enable_checkpointing=name == "first",
            callbacks=[best, pl.callbacks.LearningRateMonitor("step")] if name == "first" else [],
            logger=[pl.loggers.CSVLogger(name), pl.loggers.TensorBoardLogger(name + "-tb")],
        )
        trainer.fit(Model(0.05, functools.partial(torch.optim.Adam)), data, data)
        print("best is", os.path.basename(best.best_model_path))
"""


def test_a_killed_lightning_script_goes_on_and_keeps_its_best_checkpoint(no_route):
    runyard = no_route
    runyard.write("train.py", LIGHTNING)
    runyard("run", "--", "python", "train.py", code=1)
    runyard("resume", "1")
    with (runyard.home / "1/work/project/again/lightning_logs/version_0/metrics.csv").open() as file:
        own = merged(
            {name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)
        )
    assert [row["step"] for row in own] == list(range(16))
    again = [{**row, "step": row["step"] + 16} for row in own]
    assert runyard.json("metrics", "1") == [{**row, "lr-Adam": 0.05} for row in own] + again
    assert runyard.json("metrics", "1", "loss", "--attempt", "2")[0]["step"] == 8
    log = runyard("logs", "1").stdout
    assert "best is epoch=1-step=8.ckpt" in log and "runyard: warning" not in log
    assert runyard.json("show", "1")["reported"] == {"rate": 0.05}
    assert declared_goal(Run(runyard.home / "1"), "val/wer") == "minimize"


def test_keras_fitted_twice(no_route):
    runyard = no_route
    runyard.write(
        "train.py",
        """
        import json, keras, numpy as np
        x = np.arange(16, dtype="float32").reshape(8, 2) / 16
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        rows = []
        for _ in range(2):
            callbacks = [
                keras.callbacks.EarlyStopping("val_mae", mode="min", patience=9),
                keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 ** (epoch + 3)),
            ]
            own = model.fit(x, x[:, 0], 2, epochs=2, validation_data=(x, x[:, 1]), callbacks=callbacks)
            rows += [{name: values[epoch] for name, values in own.history.items()} for epoch in own.epoch]
        last = model.evaluate(x, x[:, 1], return_dict=True)
        rows[-1] |= {f"eval/{name}": value for name, value in last.items()}
        json.dump(rows, open("own.json", "w"))
        """,
    )
    runyard("run", "--", "python", "train.py", env={"KERAS_BACKEND": "torch", "KERAS_HOME": "keras"})
    own = written(runyard, "own.json")
    assert runyard.json("metrics", "1") == [{"step": step, **row} for step, row in enumerate(own)]
    assert len(own) == 4 and "learning_rate" in own[0]
    assert declared_goal(Run(runyard.home / "1"), "val_mae") == "minimize"
