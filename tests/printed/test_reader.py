"""The layouts in which training loops print. Every line here is invented."""

import gc
import math
import random
import sys
import time

import pytest

from runyard.printed.lines import Lines
from runyard.printed.patterns import PatternReader, suggest_pattern
from runyard.printed.reader import Reader
from runyard.store.metrics import by_step


def rows_in(text, settings=()):
    lines, reader, data, rows = Lines(), Reader(1, settings), f"{text}\n".encode(), []
    for start in range(0, len(data), 7):
        rows += reader.read(lines.feed(data[start : start + 7]))
    return rows + reader.finish()


def read(text, settings=()):
    """Each step's values, without the epoch."""
    rows = by_step(rows_in(text, settings))
    return {row.pop("step"): {name: row[name] for name in row if name != "epoch"} for row in rows}


def bar(done, postfix="", label="", total=3):
    speed = "00:01<00:02,  2.50it/s" + (postfix and f", {postfix}")
    return f"\r{label}{100 * done // total:3}%|█▍  | {done}/{total} [{speed}]"


SPLIT = {"train/loss": 0.9, "valid/loss": 1.5}
LINES = {
    "iter 10: loss 6.25, time 20.00ms": {10: {"loss": 6.25, "time": 20}},
    "Epoch 1, loss: 3.0": {1: {"loss": 3}},
    "9/9 - 1s - loss: 3.25 - accuracy: 0.5": {1: {"loss": 3.25, "accuracy": 0.5}},
    " iteration 30/ 90 | lm loss: 4.25E+00 | grad norm: 1.5 |": {30: {"lm_loss": 4.25, "grad_norm": 1.5}},
    "step=5 train loss=0.9 val loss=1.5": {5: SPLIT},
    "[train] loss=0.9, [valid] loss=1.5": {1: SPLIT},
    "step 5 train loss=0.9\nstep 5 val loss=1.5": {5: SPLIT},
    "Epoch 2 | loss (train): 0.9 | loss (dev): 1.5": {2: SPLIT},
    "Epoch 2, loss: train 0.9, val 1.5": {2: SPLIT},
    "Epoch 2/9\n------\nTrain Loss: 0.9\nValidation:\nloss: 1.5": {2: SPLIT},
    "Epoch 2 Train Loss: 0.9 Acc: 7% Val Loss: 1.5 Acc: 6% lr: 0.1": {
        2: {**SPLIT, "train/acc": 7, "valid/acc": 6, "lr": 0.1}
    },
    "loss=8.5, num_updates=40": {40: {"loss": 8.5}},
    "global_step=96, episodic_return=[21.]": {96: {"episodic_return": 21}},
    "step:1,200/9,000 val_loss:3.5": {1200: {"val_loss": 3.5}},
    "step:600 loss:3\nstep:800 loss:2\nstep:1K loss:1\nstep:1K loss:0": {
        600: {"loss": 3},
        800: {"loss": 2},
        1000: {"loss": 1},
        1200: {"loss": 0},
    },
    "| epoch 1 | 20/80 batches | ms/batch 7.5 | loss  5.5 | ppl 244.7": {
        20: {"ms/batch": 7.5, "loss": 5.5, "ppl": 244.7}
    },
    "2031-04-05 10:11:12,130 - train - INFO - fit.py:88 step 7 loss 0.5": {7: {"loss": 0.5}},
    "Test set: loss: 0.25, Accuracy: 970/1000 (97%)": {1: {"test/loss": 0.25, "test/accuracy": 97}},
    "Epoch: [0][40/50] Loss 2.5 (2.75)\nEpoch: [1][10/50] Loss 1.5 (1.75)\n"
    "Test: [0/8] Loss 9.0 (9.0)\nTest: [7/8] Loss 1.0 (2.0)": {
        40: {"Loss": 2.5},
        60: {"Loss": 1.5, "test/loss": 2},
    },
    "step 3 loss tensor(0.5, device='cuda:0', grad_fn=<Mean>)": {3: {"loss": 0.5}},
    "epoch 3 val loss 0.5\nBest epoch 1, val loss 0.25": {
        3: {"valid/loss": 0.5, "best_epoch": 1, "valid/best_loss": 0.25}
    },
    "Cost after iteration 100: 0.69\nTest loss at step 200 is 0.5": {
        100: {"Cost": 0.69},
        200: {"test/loss": 0.5},
    },
    "Learning rate for this epoch: 0.1\nMeta iteration 7, loss 0.5": {7: {"loss": 0.5}},
    "epoch：2，loss：0.5": {2: {"loss": 0.5}},
    "{'loss': '10.81', 'step': 4}": {4: {"loss": 10.81}},
    "Epoch 4 val: {'loss': np.float64(0.5), 'tags': (1, 2)}": {4: {"valid/loss": 0.5}},
    "Epoch 1/2\n1/4 [=>...] - ETA: 3s - loss: 9.0\b\b\r"
    "4/4 [=====] - 2s 5ms/step - loss: 2.0 - val_loss: 3.0\n"
    "Epoch 2/2\n4/4 ━━━━ 0s 5ms/step - loss: 1.5\r4/4 ━━━━ 1s 5ms/step - loss: 1.0\n"
    "2/2 ━━━━ 0s 5ms/step - loss: 7.0": {1: {"loss": 2, "val_loss": 3}, 2: {"loss": 1}},
    "epoch  train_loss  valid loss  time\n0  0.9  1.5  00:07\n1  0.5  1.0  00:07": {
        0: {"train_loss": 0.9, "valid/loss": 1.5},
        1: {"train_loss": 0.5, "valid/loss": 1},
    },
    "| Step | Loss |\n|---|---|\n| 10 | 0.5 |\n| 20 | 0.25 |": {10: {"Loss": 0.5}, 20: {"Loss": 0.25}},
    "step 3 loss 0.5 time: 10m 8s\nINFO:root:📊 Evaluation Results:\nINFO:root:  Loss: 0.75": {
        3: {"loss": 0.5, "valid/loss": 0.75}
    },
    "[10]\ttrain-rmse:0.5\n[20]\ttraining's l2_loss: 0.25": {
        10: {"train-rmse": 0.5},
        20: {"train/l2_loss": 0.25},
    },
    "[1,  200] loss: 2.5\n[2,  200] loss: 1.5": {200: {"loss": 2.5}, 400: {"loss": 1.5}},
    "[0/5][50/80] Loss_D: 0.5\n[1/5][10/80] Loss_D: 0.25": {50: {"Loss_D": 0.5}, 90: {"Loss_D": 0.25}},
    "Loss: 1.5 | Acc: 30.0% (30/100) 7/39": {7: {"Loss": 1.5, "Acc": 30}},
    "Epoch: 002, Loss: 1.5, Train: 0.5, Val: 0.25": {2: {"Loss": 1.5, "Train": 0.5, "Val": 0.25}},
    "iteration 4 | loss: 1.5 | number of nan iterations: 0 |": {4: {"loss": 1.5}},
    "a: b\nc: d\ne: f\nStep: 4th\nbatch loss:0.5": {4: {"batch_loss": 0.5}},
    "step,loss\n10,0.5": {10: {"loss": 0.5}},
    "-----\n| rollout/ |  |\n|  ep_rew_mean | 9.5 |\n| time/ |  |\n|  total_timesteps | 512 |\n-----": {
        512: {"rollout/ep_rew_mean": 9.5}
    },
    "[rank1]: loss=11\nloss=1[rank1]: loss=12\n\n[Rank 2] loss=21\n[rank0]: loss=2": {
        1: {"loss": 1},
        2: {"loss": 2},
    },
    "n_layer = 4\nlr: 0.1\nname: small\naux_loss: 0.4\nepoch: 30\nloss: 2.5": {1: {"loss": 2.5}},
    "iter 10 || Loss: 0.5 || /env/aug.py:23: UserWarning: p=0.5": {10: {"Loss": 0.5}},
    "INFO | net.trainer:after_iter:24 - iter: 20/47, loss: 0.5": {20: {"loss": 0.5}},
    "iter 10 loss 0.5\nloss: 0.75, mIoU: 0.25": {10: {"loss": 0.5, "summary/loss": 0.75, "mIoU": 0.25}},
    "step=5 loss=0.9 phase=train\nstep=5 loss=1.5 phase=val": {5: SPLIT},
    '{"step": 5, "mode": "train", "loss": 0.9}\n{"step": 5, "mode": "val", "loss": 1.5}': {5: SPLIT},
    "Epoch 2 | loss: 0.9 (train) | loss: 1.5 (val)": {2: SPLIT},
    "Epoch 2 loss: 0.9 [train]\nEpoch 2 loss: 1.5 [val]": {2: SPLIT},
    "Epoch 2 [train], loss: 0.9\nEpoch 2 [val], loss: 1.5": {2: SPLIT},
    "Epoch 2: loss 0.9 on train set\nEpoch 2: loss 1.5 on the validation set": {2: SPLIT},
    "step 5 loss=2.0\nEvaluating on the test set\nloss=1.5": {5: {"loss": 2, "test/loss": 1.5}},
    "INFO:train:step 5 val_loss 1.5 acc 0.5": {5: {"val_loss": 1.5, "acc": 0.5}},
    "epoch 2 val_loss 1.5\nval_loss: 0.5 (best)\nBest model:\nval_loss: 0.5\nepoch 3 val_loss 1.0 (best)": {
        2: {"val_loss": 1.5},
        3: {"val_loss": 1},
    },
    "Epoch 1\nval_loss: 1.5 (best)\nEpoch 2\nval_loss: 0.5 (best)": {
        1: {"val_loss": 1.5},
        2: {"val_loss": 0.5},
    },
    "epoch 2 val_loss 1.5\nBest: {'val_loss': 0.5}": {2: {"val_loss": 1.5, "best_val_loss": 0.5}},
    "epoch 2 loss 1.5\nEpoch 2: reducing learning rate of group 0 to 1.0e-04.": {2: {"loss": 1.5}},
    "epoch 2 accuracy 0.75\nclass 0 accuracy: 0.5\nClass 1 accuracy: 1.0": {2: {"accuracy": 0.75}},
    "train:  10%|█▍  | 1.00k/10.0k [00:01<00:09, 1.00kit/s, loss=0.5]": {1: {"loss": 0.5}},
    "The loss is 0.5\nThe F1 score is 0.25\nThe test error is 0.75": {
        1: {"loss": 0.5, "F1_score": 0.25, "test/error": 0.75}
    },
    "At step 4, the cost is 0.5\nstep 5 error 12": {4: {"cost": 0.5}, 5: {"error": 12}},
    "step=5 rank=16 loss=0.5\nrank=16 step=6 loss=0.25": {
        5: {"rank": 16, "loss": 0.5},
        6: {"rank": 16, "loss": 0.25},
    },
    "step=5 rank=2 loss=0.5\nstep=6 rank=2 loss=0.25": {
        5: {"rank": 2, "loss": 0.5},
        6: {"rank": 2, "loss": 0.25},
    },
    "rank=4 loss=9.0\nrank=4 loss=8.0\nrank=0 loss=0.5": {1: {"loss": 0.5}},
    "step 5 loss 0.5 time 2s\nstep 5 loss 1.5 time 3s\nstep 5 loss 1.5\nstep 5 loss 2.5": {
        5: {"loss": 0.5, "time": 2, "loss#2": 1.5, "time#2": 3, "loss#3": 2.5}
    },
    "epoch 1 loss 2.5\nniter: 300\nProgress (epoch 2, total_steps 80)\nloss: 1.5": {
        1: {"loss": 2.5},
        2: {"loss": 1.5},
    },
    "step 5 loss 0.5\nstep 5 loss inf": {5: {"loss": math.inf}},
    "step 5 loss 0.12\nstep 5 loss 0.1234": {5: {"loss": 0.1234}},
    "step 5 total cost = 0.5\nscore = 0.25\ntotal_cost = 2.5": {
        5: {"total_cost": 0.5, "score": 0.25, "summary/total_cost": 2.5}
    },
    "rank=1 loss=9.0\nrank=4 loss=9.0\nrank=0 loss=0.5\nrank=8 loss=9.0": {1: {"loss": 0.5}},
    "Rank 4: loss=9.0\n[rank 8] loss=9.0\nlocal_rank=4 loss=9.0\nloss=0.5": {1: {"loss": 0.5}},
    "epoch 2 trainError: 0.5 testError: 2.5e-1": {2: {"trainError": 0.5, "testError": 0.25}},
    "epoch 2 | trainError: 5% | lr 0.1": {2: {"trainError": 5, "lr": 0.1}},
    "step 1.5k loss 0.5\nstep 2.0k loss 0.25": {1500: {"loss": 0.5}, 2000: {"loss": 0.25}},
    "Episode 1 reward=2.5 steps=20\nEpisode 2 reward=1.5 steps=13": {
        1: {"episode": 1, "reward": 2.5},
        2: {"episode": 2, "reward": 1.5},
    },
    "[9/50] loss 0.5\nacc 9.0 (8.0)\nTest: [0/2] loss 3.0 (3.0)\nacc 1.0 (1.0)\n"
    "Test: [1/2] loss 1.0 (2.0)\nacc 3.0 (2.0)": {9: {"loss": 0.5, "acc": 9, "test/loss": 2, "test/acc": 2}},
}


@pytest.mark.parametrize("text", LINES)
def test_values_come_under_their_names_and_steps(text):
    assert read(text) == LINES[text]


@pytest.mark.parametrize(
    "text",
    [
        "n_layer = 4",
        "dropout=0.2 alpha=3",
        "lr=0.001",
        "Overriding: max_iters = 20",
        "loss_weight: 0.5",
        "{'lr': 0.1, 'batch_size': 32, 'epoch': 5}",
        "Options(\nddp_wait=1800,\n)",
        "  (drop): Dropout(p=0.25, inplace=False)",
        "rnn.py:9: UserWarning: got dropout=0.2 and loss=1.0\n  check(x=1)",
        "Namespace(loss=0.5, epoch=3)",
        "Epoch 3: val_loss improved from 0.5 to 0.4, saving model",
        "Saved model with loss 0.5",
        "accuracy: 0.5 -> 0.75",
        "loss: 0,5",
        "train/val loss: 0.5/0.75",
        "0.5 loss 0.75 acc",
        "   precision  recall  f1-score  support\n0  0.5  0.5  0.5  10\naccuracy  0.5  20",
        "number of parameters: 0.80M",
        bar(1, label="Loading shards: "),
    ],
)
def test_settings_models_and_remarks_are_no_metrics(text):
    assert read(text) == {}


def test_a_setting_of_the_job_is_no_metric_when_echoed():
    assert read("gain=3\nheight=2", ["model.gain"]) == {1: {"height": 2}}


@pytest.mark.parametrize(
    "counts",
    [(0, 1, 1, 2, 2, 3), (1, 2, 2, 3, 3, 3), (0, 0, 0, 0, 0, 3)],
    ids=["values first", "count first", "quicker than its redraws"],
)
def test_a_redrawn_bar_gives_a_row_for_each_step(counts):
    text = bar(0) + "".join(
        bar(done, f"loss={loss}") for done, loss in zip(counts, (9, 9, 8, 8, 7, 7), strict=True)
    )
    assert rows_in(text) == [{"step": 1, "loss": 9}, {"step": 2, "loss": 8}, {"step": 3, "loss": 7}]


def test_bars_run_on_through_epochs_and_validation():
    text = ""
    for epoch in (1, 2):
        text += bar(0, label=f"Epoch {epoch}: ", total=2)
        text += "".join(bar(done, f"loss={epoch}.{done}", f"Epoch {epoch}: ", 2) for done in (1, 2))
        text += "".join(bar(done, f"loss={epoch}{done}.5", "Validation: ") for done in (1, 2, 3))
    assert read(text) == {
        1: {"loss": 1.1},
        2: {"loss": 1.2, "valid/loss": 13.5},
        3: {"loss": 2.1},
        4: {"loss": 2.2, "valid/loss": 23.5},
    }


def losses(*steps, name="loss"):
    return "".join(f"step {step} {name} {step}.5\n" for step in steps)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        (losses(10, 20, 10, 20, 10), [10, 20, 30, 40, 50]),
        (losses(0, 1, 2) + "Fine-tuning\n" + losses(0, 1), [0, 1, 2, 3, 4]),
        (losses(10, 20, 30) + "== Stage 2 ==\n" + losses(20, 40), [10, 20, 30, 50, 70]),
        (losses(10) + "Fold 2\n" + losses(10), [10, 20]),
        (losses("0/9", "9/9", "0/9").replace("/9.", "."), [0, 9, 10]),
        (losses(0, 9, name="val_loss") + "Phase 2\n" + losses(0, name="val_loss"), [0, 9, 10]),
        ("stage 1 step 5 loss 1.0\nstage 1 step 9 loss 1.0\nstage 2 step 7 loss 1.0", [5, 9, 16]),
    ],
)
def test_a_counter_that_begins_again_runs_on(text, steps):
    assert [row["step"] for row in rows_in(text)] == steps


def test_redone_steps_and_an_inner_loop_move_no_steps():
    assert list(read(losses(10, 20, 30, 20, 30, 40))) == [10, 20, 30, 40]
    for steps in ([1, 2, 3, 4], [100, 200, 300]):
        text = "".join(losses(1, 2, 3, name="inner_loss") + losses(step) for step in steps)
        assert [row["step"] for row in rows_in(text) if "loss" in row] == steps


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("loss", "Epoch {0} loss: {0}.5 val_loss: 7.0"),
        ("loss", "loss={0}.5 val_loss=7.0"),
        ("train_loss", "Epoch {0} train_loss: {0}.5\nEpoch {0} val_loss: 7.0"),
        ("gap", "epoch={0} gap={0}.5 val_loss=7.0"),
    ],
)
def test_a_summary_of_an_epoch_stands_beside_its_last_batch(name, summary):
    text = ""
    for epoch in (1, 2):
        text += "".join(bar(done, f"{name}={epoch}.{done}", f"Epoch {epoch}: ", 2) for done in (1, 2))
        text += f"\n{summary.format(epoch)}\n"
    assert read(text) == {
        1: {name: 1.1},
        2: {name: 1.2, f"summary/{name}": 1.5, "val_loss": 7},
        3: {name: 2.1},
        4: {name: 2.2, f"summary/{name}": 2.5, "val_loss": 7},
    }


def test_a_bar_over_epochs_and_their_lines_give_one_curve():
    text = "".join(
        f"\nEpoch {epoch} loss: {epoch}.5\n" + bar(epoch, f"loss={epoch}.5") for epoch in (1, 2, 3)
    )
    assert read(text) == {epoch: {"loss": epoch + 0.5} for epoch in (1, 2, 3)}


@pytest.mark.parametrize(
    "line",
    [
        "Top result at epoch 1: val_loss 0.5",
        "Top result at epoch 1: val_loss=0.5, acc=0.9",
        "Lowest so far at step 1: val_loss 0.5",
        "Top model:\nval_loss: 0.5",
        "Top results: {'val_loss': 0.5}",
        "the cost is 12.50",
        "So the total cost is 12.50.",
        "total cost = 12.50",
        "So the total cost = 12.50",
        "cost: 12.50 dollars.",
        "cost = 5.5 + 7.0",
        "Answer: we find that the loss = 2.5",
        "step 3 sample: final score: 2.5",
        "Two apples cost 12.50 dollars.",
        "step 3 sample: the score was 2.5",
        "The firm reported a loss of 2.5 million",
        "Error 404",
        "Error: 2",
        "HTTP Error 503: Service Unavailable",
        "step 3: Error 404",
        "KeyError: 5",
        "ValueError: 0.5",
        "ShapeError: 0.5 is too small",
    ],
)
def test_earlier_bests_prose_and_error_codes_are_no_new_values(line):
    rows = read(f"epoch 3 val_loss 1.5\n{line}")
    assert {step: [name for name in row if "best" not in name] for step, row in rows.items()} == {
        3: ["val_loss"]
    }
    assert rows[3]["val_loss"] == 1.5


@pytest.mark.parametrize(
    "line",
    ["Error rate = 0.8", "Average return = 0.8", "Recall score = 0.8", "Score: 0.8 using the best model"],
)
def test_a_result_with_an_everyday_name_is_no_prose(line):
    assert [value for row in read(line).values() for value in row.values()] == [0.8]


def test_a_percentage_that_is_printed_again_with_one_digit_is_the_same_value():
    assert list(read("step 5 acc 51.26\nstep 5 acc 51.3")[5]) == ["acc"]


def test_a_dict_after_a_bar_has_the_step_of_the_bar_and_keeps_its_nan():
    text = bar(49, total=100) + "{'loss': 2.0, 'epoch': 0.5}\n" + bar(50, total=100)
    text += bar(100, total=100) + "{'loss': nan, 'epoch': 1.0}\n" + bar(100, total=100)
    rows = read(text)
    assert list(rows) == [50, 100] and rows[50] == {"loss": 2} and math.isnan(rows[100]["loss"])


def test_a_suggested_pattern_reads_the_lines_that_it_came_from():
    lines = ["starting 2 workers", *(f"(pass {n})  it's   at {1 / n:.2f} units" for n in (2, 4, 10))]
    pattern, line = suggest_pattern(lines)
    assert line == lines[-1] and "'" not in pattern
    assert PatternReader([pattern]).read(lines) == [{"step": n, "at": 1 / n} for n in (2, 4, 10)]
    assert suggest_pattern(["hello", "version 1.5"]) is None


def test_any_text_is_read_without_an_error():
    chance, pieces = random.Random(0), [piece for text in LINES for piece in text.split(" ")]
    pieces += ["9" * 400, "1e999", "nan", "{", "}", "\n", "\r", bar(0, "loss=1"), "{1: 2}", "step", "|"]
    for _ in range(300):
        text = " ".join(chance.choices(pieces, k=20))
        assert all(type(row["step"]) is int for row in rows_in(text))
        suggest_pattern(text.split("\n") * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["1", "1 ", " ", "a", "a=", "(", "loss ", "1,", "1/", "1% [", "|", "a:", "-", "{"]
)
def test_a_long_line_takes_no_quadratic_time(piece):
    began = time.process_time()
    Reader().read([f"loss 1 {piece * (60_000 // len(piece))} 1", f"x{piece * (60_000 // len(piece))}x"])
    assert time.process_time() - began < 2


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log():
    lines, reader, sizes = Lines(), Reader(), []
    for start in (0, 5000):
        for step in range(start, start + 5000):
            reader.read(lines.feed(f"step {step} loss_{step:06}=0.5\n".encode()))
        gc.collect()
        sizes.append(sys.getallocatedblocks())
    assert sizes[1] - sizes[0] < 1000


@pytest.mark.parametrize("advice", ["Set the variable FULL_ERROR=1 for more.", "To debug, try SYNC_LAUNCH=1"])
def test_advice_to_set_a_variable_is_no_metric(advice):
    assert read(f"step=1 loss=2.0\n{advice}") == {1: {"loss": 2.0}}
