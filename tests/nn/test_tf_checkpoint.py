"""The files in tensorflow_files/ come from real TensorFlow; make.py there says how."""

import json
import shutil
import struct
from pathlib import Path

import cramjam
import pytest
import torch

from runyard.base.errors import UserError
from runyard.base.tensorflow_wire import masked_crc, varint
from runyard.nn.convert.tf_bundle import Bundle
from runyard.nn.convert.tf_gpt2 import OpenAICheckpoint, newest_prefix
from runyard.optim.multistep import MultistepAdam

FILES = Path(__file__).with_name("tensorflow_files")
DATA = "model.ckpt.data-00000-of-00001"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FILES / "gpt2", tmp_path / "117M")


@pytest.fixture
def variables():
    bundle = Bundle(FILES / "gpt2/model.ckpt")
    return {name: bundle.read(name) for name in bundle.shapes if "Adam" not in name}


def rewrite(folder, variables):
    """Replace the checkpoint with one whose index has a snappy block for each variable."""
    index, data = bytearray(), bytearray()

    def add_block(pairs):
        body = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs)
        stored = bytes(cramjam.snappy.compress_raw(body + struct.pack("<II", 0, 1))) + b"\1"
        place = varint(len(index)) + varint(len(stored) - 1)
        index.extend(stored + struct.pack("<I", masked_crc(stored)))
        return place

    places = [(b"", add_block([(b"", b"\x08\x01")]))]
    for name, tensor in sorted(variables.items()):
        content = tensor.float().numpy().tobytes()
        shape = b"".join(b"\x12\x02\x08" + varint(size) for size in tensor.shape)
        entry = b"\x08\x01\x12" + varint(len(shape)) + shape + b"\x20" + varint(len(data))
        entry += b"\x28" + varint(len(content)) + b"\x35" + struct.pack("<I", masked_crc(content))
        data += content
        places.append((name.encode(), add_block([(name.encode(), entry)])))
    footer = (add_block([]) + add_block(places)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    (folder / "model.ckpt.index").write_bytes(index + footer)
    (folder / DATA).write_bytes(data)
    return folder


@pytest.mark.slow
def test_transformers_gives_tensorflows_logits_and_adam_continues_as_there():
    from transformers import GPT2Config, GPT2LMHeadModel

    checkpoint = OpenAICheckpoint(FILES / "gpt2")
    expected = json.loads((FILES / "expected.json").read_text())
    model = GPT2LMHeadModel(GPT2Config(**checkpoint.config, bos_token_id=0, eos_token_id=0)).eval()
    model.transformer.load_state_dict(dict(checkpoint.weights()), strict=True)
    ids = torch.tensor([expected["ids"]])
    logits = model(ids).logits[0]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]))

    assert (checkpoint.optimizer, checkpoint.global_step) == ("adam", 1)
    optimizer = MultistepAdam(model.parameters(), lr=0.01, eps=1e-3)
    for name, weight in model.transformer.named_parameters():
        optimizer.state[weight] = checkpoint.optimizer_state(name)
    logits.square().mean().backward()
    optimizer.step()
    for name, weight in expected["after_another_step"].items():
        torch.testing.assert_close(
            model.transformer.get_parameter(name), torch.tensor(weight), rtol=0, atol=1e-6
        )


def test_every_type_from_three_shards():
    bundle = Bundle(FILES / "types/model.ckpt")
    assert len(list(FILES.glob("types/*-of-00003"))) == 3
    for name in (
        "float32",
        "float64",
        "float16",
        "bfloat16",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "bool",
    ):
        expected = torch.tensor([[0, 1, 2], [3, 4, 100]]).to(getattr(torch, name))
        torch.testing.assert_close(bundle.read(name), expected, rtol=0, atol=0)
    assert bundle.read("empty").shape == (0, 3)
    for name, reason in (("string", "does not hold plain numbers"), ("partitioned", "is partitioned")):
        with pytest.raises(UserError, match=f"{name} {reason}"):
            bundle.read(name)


def test_weights_alone_behind_a_compressed_index(folder, variables):
    del variables["global_step"]
    (folder / "hparams.json").unlink()
    checkpoint = OpenAICheckpoint(rewrite(folder, variables))
    torch.testing.assert_close(dict(checkpoint.weights()), dict(OpenAICheckpoint(FILES / "gpt2").weights()))
    assert checkpoint.config == {"vocab_size": 7, "n_positions": 5, "n_embd": 4, "n_layer": 2}
    assert (checkpoint.optimizer, checkpoint.global_step) == (None, None)
    assert checkpoint.optimizer_state("wte.weight") == {}


@pytest.mark.parametrize("momentum", [False, True])
def test_adafactor_slots(folder, variables, momentum):
    matrix = {"exp_avg": (1, 4, 4), "exp_avg_sq_row": (1, 4), "exp_avg_sq_col": (1, 4)}
    vector = {"exp_avg": (4,), "exp_avg_sq": (4,)}
    expected = {}
    for ours, theirs, slots in [
        ("h.1.attn.c_proj.weight", "h1/attn/c_proj/w", matrix),
        ("ln_f.bias", "ln_f/b", vector),
    ]:
        expected[ours] = {"step": torch.tensor(1)}
        for number, (key, shape) in enumerate(list(slots.items())[0 if momentum else 1 :]):
            slot = torch.full(shape, float(number))
            variables[f"model/{theirs}/AdafactorW{f'_{number}' if number else ''}"] = slot
            expected[ours][key] = slot.squeeze(0)
    checkpoint = OpenAICheckpoint(rewrite(folder, variables))
    assert checkpoint.optimizer == "adafactor"
    torch.testing.assert_close({name: checkpoint.optimizer_state(name) for name in expected}, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model/wte": None}, "is not GPT-2"),
        ({"model/h1/ln_2/g": None}, "lacks GPT-2's variable model/h1/ln_2/g"),
        ({"model/h0/mlp/c_fc/w": torch.ones(1, 16, 4)}, r"c_fc/w has the shape \[1, 16, 4\], not \[4, 16\]"),
        ({"model/h0/gate/w": torch.ones(4)}, "holds model/h0/gate/w"),
    ],
)
def test_another_model_is_refused(folder, variables, change, message):
    rewrite(folder, {name: value for name, value in (variables | change).items() if value is not None})
    with pytest.raises(UserError, match=rf"model\.ckpt\.index.*{message}"):
        OpenAICheckpoint(folder)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (DATA, lambda data: data[: len(data) // 2], "is cut off"),
        (DATA, lambda data: data[::-1], "does not match its checksum"),
        (DATA, None, "No such file"),
        ("model.ckpt.index", None, "No such file"),
        ("model.ckpt.index", lambda data: data[:-1], "does not end like an index"),
        ("model.ckpt.index", lambda data: data.replace(b"model", b"modal"), "does not match its checksum"),
        ("checkpoint", lambda data: b"", "names no checkpoint"),
        ("hparams.json", lambda data: data[:-5], ""),
        ("hparams.json", lambda data: data.replace(b'layer": 2', b'layer": 12'), "n_layer is 12.*has 2"),
        ("hparams.json", lambda data: data.replace(b'head": 2', b'head": 3'), "divisor of the width 4"),
    ],
)
def test_a_bad_file_is_named(folder, name, spoil, message):
    path = folder / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(UserError, match=f"{path}.*{message}"):
        dict(OpenAICheckpoint(folder).weights())


def test_any_changed_byte_of_an_index_is_refused_or_harmless(tmp_path):
    whole, refusals = (FILES / "types/model.ckpt.index").read_bytes(), 0
    shapes = Bundle(FILES / "types/model.ckpt").shapes
    for position in range(len(whole)):
        (tmp_path / "a.index").write_bytes(
            whole[:position] + bytes([whole[position] ^ 0x81]) + whole[position + 1 :]
        )
        try:
            assert Bundle(tmp_path / "a").shapes == shapes
        except UserError:
            refusals += 1
    assert refusals > len(whole) - 60  # only padding and the unused meta-index go unchecked


def test_finding_the_newest_checkpoint(tmp_path):
    with pytest.raises(UserError, match=f"{tmp_path} holds no TensorFlow checkpoint"):
        OpenAICheckpoint(tmp_path)
    for step in (900, 1000):
        (tmp_path / f"model.ckpt-{step}.index").touch()
    assert newest_prefix(tmp_path) == tmp_path / "model.ckpt-1000"
    older = tmp_path / "model.ckpt-900"
    assert newest_prefix(older) == newest_prefix(tmp_path / "model.ckpt-900.index") == older
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "gs://bucket/run0/model.ckpt-900"\r\n')
    assert newest_prefix(tmp_path) == older
