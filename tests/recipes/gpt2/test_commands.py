"""The gpt2 recipe through the real command line."""

import math
import shutil
import subprocess
import sys

import pytest
from train.training import prose, steps_saved, stored, tiny_job, untimed

from runyard.recipes import config_class, examples

from support.cases import mostly_slow


@pytest.mark.slow
def test_gpt2_tiny_passes_1_88_on_tinyshakespeare(runyard, shared):
    runyard("run", "gpt2-tiny", f"data.train={shared}/data/tinyshakespeare/input.txt")
    shown = runyard.json("show", 1)
    assert (shown["config"]["model"]["context"], shown["config"]["data"]["tokenizer"]) == (64, "chars")
    assert shown["metrics"]["valid/tokens"] == math.ceil(1_115_394 / 10) - 1
    assert shown["metrics"]["valid/loss"] < 1.88


@pytest.mark.slow
def test_a_model_is_evaluated_sampled_and_built_on_without_its_data(runyard):
    runyard.write("other.txt", prose(50, seed=1))
    runyard("run", tiny_job(runyard, {"data.test": "other.txt"}))
    logged = untimed(stored(runyard, 1))[-1]
    assert runyard.json("eval", 1) == {
        name: logged[name] for name in logged if name[:5] in ("valid", "test/")
    }
    (runyard.project / "book.txt").unlink()
    shutil.rmtree(runyard.env["RUNYARD_CACHE"])

    assert runyard.json("eval", 1, "data.valid=other.txt")["valid/loss"] == logged["test/loss"]
    cells = runyard.json("table", "-m", "valid/loss", "-m", "valid/loss@other.txt")[0]["metrics"]
    assert [one["mean"] for one in cells.values()] == [logged["valid/loss"], logged["test/loss"]]
    assert "no effect" in runyard.refuses("eval", 1, "optim.lr=1")
    samples = runyard.json("sample", 1, "--prompt", "the ", "--length", 30, "--count", 2, "--top-p", 0.9)
    assert [(text[:4], len(text)) for text in samples] == [("the ", 34)] * 2
    assert samples[0] != samples[1]
    assert set("".join(samples)) <= set(prose())
    assert "30" in runyard.refuses("sample", 1, "--at", 12)

    other = ["data.train=other.txt", "data.valid=other.txt", "train.batch_size=4", "resources.cpus=1"]
    runyard("run", "--recipe", "gpt2", "train.init_from=1@best", "train.steps=0", *other)
    assert untimed(stored(runyard, 2))[0]["valid/loss"] == logged["test/loss"]
    shutil.rmtree(runyard.home / "1")
    runyard("resume", 2, "train.steps=2")
    assert steps_saved(stored(runyard, 2))[-1] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (None, [], "book.txt does not exist"),
        (b"", [], "book.txt is empty"),
        (b"\xef\xbb\xbf", [], "book.txt is empty"),
        (b"only a few words", [], "too short for one window"),
        (b"fine\n" * 6 + b"it\x92s\n" + b"fine\n" * 99, [], "book.txt:7: byte 0x92 is not UTF-8"),
        (b"fine\nit\x92s\n" * 99, ["data.tokenizer=bpe"], "book.txt:2: byte 0x92"),
        (b"text " * 99, ["data.vocab_size=500"], "add data.tokenizer=bpe"),
        (b"text " * 99, ["data.train=null"], "Add data.train=PATH"),
        (b"text " * 99, ["model.heads=3"], "must be a multiple of model.heads=3"),
        (b"text " * 99, ["train.loss_scale=8"], "is for train.precision=fp16"),
        (b"text " * 99, ["train.init_from=."], "has no config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_message_and_no_run(runyard, content, words, message):
    if content is not None:
        (runyard.project / "book.txt").write_bytes(content)
    data = [] if "data.train=null" in words else ["data.train=book.txt"]
    assert message in runyard.refuses("run", "gpt2-tiny", *data, *words)


def test_configs_and_preparing_text_need_no_torch(runyard):
    book = runyard.write("book.txt", prose())
    script = f"""if True:
        import sys
        from runyard.recipes import config_class
        config = config_class("gpt2")(data={{"train": "{book}", "tokenizer": "bpe"}}, model={{"context": 8}})
        assert "numpy" not in sys.modules
        from runyard.worker.prepare import handle
        configs = [config.model_dump(mode="json")] * 2
        print(handle({{"recipe": "gpt2", "configs": configs, "held": [{{}}] * 2, "run": None}}))
        assert "torch" not in sys.modules
    """
    printed = subprocess.check_output([sys.executable, "-c", script], env=runyard.env, text=True)
    assert printed.count("'data.train': 'sha256:") == 2


@pytest.mark.parametrize("name", mostly_slow([name for name in examples() if name.startswith("gpt2")]))
def test_each_examples_complete_config_validates_back_to_itself(runyard, name):
    config = runyard.json("plan", name)[0]["config"]
    assert config_class("gpt2").model_validate(config).model_dump(mode="json") == config


@pytest.mark.slow
def test_the_demo_shows_a_curve_a_sample_and_what_to_type(runyard):
    small = ["train.steps=20", "train.batch_size=2", "model.width=16", "data.max_held_back_tokens=200"]
    printed = runyard("demo", *small, "data.vocab_size=257", "resources.cpus=1").stdout
    curve, _, rest = printed.partition("\ndef read(self")
    assert "loss by step" in curve
    assert "runyard resume 1" in rest
