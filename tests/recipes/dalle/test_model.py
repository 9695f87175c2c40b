"""The transformer, against the original's reference values and a plain one that masks joint logits."""

import math

import pytest
import torch
import torch.nn.functional as F

from runyard.nn.activations import activate
from runyard.nn.decoding import generate
from runyard.recipes.dalle.config import DalleModel, DalleOptim
from runyard.recipes.dalle.model import Dalle, Vocabulary, attention_mask
from runyard.recipes.dalle.options import top_k_at
from runyard.recipes.dalle.plateau import plateau_factor
from runyard.recipes.dalle.text import padded

PATTERNS = ["axial_row", "axial_col", "conv_like", "full"]
L16 = {"layers": 16, "width": 512, "heads": 16}
SIZES = {  # the settings, text rows, and parameters: of a layer, the embeddings, the head and all
    "L16_CLIP_vocab": (
        {**L16, "sandwich_norm": True},
        49_488,
        [5_253_120, 25_920_000, 25_913_680, 135_883_600],
    ),
    "L16": (L16, 8272, [5_251_072, 4_817_408, 4_769_872, 93_604_432]),
    "unit_test": ({"layers": 1, "width": 64, "heads": 1}, 8272, [66_560, 602_176, 604_368, 1_273_104]),
}
MASKS = """
    100 00000000  100 00000000
    110 00000000  110 00000000
    111 00000000  111 00000000
    111 10000000  111 10000000
    111 11000000  111 01000000
    111 11100000  111 00100000
    111 00010000  111 10010000
    111 00011000  111 01001000
    111 00011100  111 00100100
    111 00000010  111 10010010
    111 00000011  111 01001001
"""


def parameters(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def full_size(name):
    settings, rows, _ = SIZES[name]
    with torch.device("meta"):
        return Dalle(DalleModel(**settings), Vocabulary(rows, 1024, 16))


def small(**settings):
    """With weights far from their start, so that no gain of 1 or bias of 0 hides a slip."""
    torch.manual_seed(0)
    shape = DalleModel(
        layers=4, width=12, heads=2, head_size=8, text_length=3, attention=PATTERNS, **settings
    )
    model = Dalle(shape, Vocabulary(text_rows=13, codes=7, grid=4))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model, torch.cat([torch.tensor(padded([[5, 7], [1, 2, 3]], 10, 3)), torch.randint(7, (2, 16))], 1)


def test_the_masks_of_the_small_example():
    rows = [line.split() for line in MASKS.strip().splitlines()]
    for pattern, part in (("axial_row", slice(2)), ("axial_col", slice(2, 4))):
        expected = [[digit == "1" for digit in "".join(row[part])] for row in rows]
        assert attention_mask(pattern, 3, 3).tolist() == expected


@pytest.mark.parametrize(
    ("pattern", "pairs"), [("axial_row", 26_136), ("axial_col", 26_136), ("full", 56_616)]
)
def test_allowed_pairs_at_full_size(pattern, pairs):
    mask = attention_mask(pattern, 81, 16)
    assert (mask.shape, mask.sum()) == ((336, 336), pairs)


def test_the_convolution_sees_the_earlier_half_of_a_window_that_does_not_wrap():
    def seen(row, column):
        allowed = attention_mask("conv_like", 2, 8)[2 + 8 * row + column]
        assert allowed[:2].all()
        return {divmod(cell, 8) for cell in allowed[2:].nonzero().flatten().tolist()}

    assert seen(4, 4) == {(row, column) for row in (2, 3) for column in range(2, 7)} | {
        (4, 2),
        (4, 3),
        (4, 4),
    }
    assert seen(1, 0) == {(0, 0), (0, 1), (0, 2), (1, 0)}


@pytest.mark.parametrize("name", SIZES)
def test_parameter_counts(name):
    model = full_size(name)
    assert [parameters(part) for part in (model.blocks[0], model.embed, model.head, model)] == SIZES[name][2]


def test_parameters_of_each_pipeline_stage():
    model = full_size("L16_CLIP_vocab")
    stages = [[model.embed], model.blocks[:7], model.blocks[7:14], [*model.blocks[14:], model.head]]
    assert [parameters(*stage) for stage in stages] == [25_920_000, 36_771_840, 36_771_840, 36_419_920]


@pytest.mark.parametrize(("rows", "loss"), [(49_488, 7.416224), (8272, 7.192617)])
def test_the_loss_of_equal_logits(rows, loss):
    model = Dalle(DalleModel(layers=1, width=4, heads=1, head_size=4), Vocabulary(rows, 1024, 16))
    for weight in model.head.parameters():
        weight.data.zero_()
    sums = model(torch.randint(1024, (1, 337)))
    assert (sums["text_loss"] / 80 + 7 * sums["image_loss"] / 256).item() / 8 == pytest.approx(loss, abs=2e-6)


def test_reference_values():
    assert padded([[5, 7]], 10, 4).tolist() == [[0, 5, 7, 12, 13]]
    assert padded([[0, 1, 2, 3, 4], [0]], 10, 4).tolist() == [[0, 0, 1, 2, 3], [0, 0, 11, 12, 13]]
    assert activate("geglu", torch.tensor([2.0, 1.0])).item() == pytest.approx(1.6827, abs=1e-4)
    assert [top_k_at(threshold, 50_512) for threshold in (0.5, 0.9, 0.99)] == [25_256, 5051, 505]
    assert [top_k_at(threshold, 9296) for threshold in (0.5, 0.9, 0.99, 1)] == [4648, 929, 92, 1]


def test_layer_scale_starts_by_the_layers_own_number():
    model = Dalle(DalleModel(layers=26, width=2, heads=1, head_size=2), Vocabulary(90, 4, 2))
    for end in ("attention_end", "mlp_end"):
        scales = [getattr(block, end).scale[0].item() for block in model.blocks]
        assert scales == pytest.approx([0.1] * 18 + [1e-5] * 6 + [1e-6] * 2)


def plain_loss(model, tokens, sandwich):
    """As the original: one table of logits, masked by position, where code c is class 13 + c."""
    w = dict(model.named_parameters())

    def norm(x, name):
        return F.layer_norm(x, [12], w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x, name):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def added(x, name):
        return w[f"{name}.scale"] * (norm(x, f"{name}.norm") if sandwich else x)

    cells = torch.arange(16)
    image = w["embed.image.weight"][tokens[:, 4:]]
    image = image + w["embed.rows.weight"][cells // 4] + w["embed.columns.weight"][cells % 4]
    x = torch.cat([w["embed.text.weight"][tokens[:, :4]] + w["embed.text_positions.weight"], image], 1)[
        :, :-1
    ]
    for layer, pattern in enumerate(PATTERNS):
        at = f"blocks.{layer}"
        q, k, v = (
            linear(norm(x, f"{at}.attention_norm"), f"{at}.attention.qkv").view(2, 19, 3, 2, 8).unbind(2)
        )
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(8)
        weights = scores.masked_fill(~attention_mask(pattern, 4, 4), -torch.inf).softmax(-1)
        mixed = torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)
        x = x + added(linear(mixed, f"{at}.attention.out"), f"{at}.attention_end")
        values, gates = linear(norm(x, f"{at}.mlp_norm"), f"{at}.mlp.up").split(48, -1)
        x = x + added(linear(values * F.gelu(gates), f"{at}.mlp.down"), f"{at}.mlp_end")
    logits = torch.cat([linear(norm(x, "head.norm"), f"head.{part}") for part in ("text", "image")], -1)
    banned = (torch.arange(19)[:, None] < 3) != (torch.arange(20) < 13)
    logits = logits.masked_fill(banned, torch.finfo().min).mT
    text, image = logits[..., :3], logits[..., 3:]
    return (F.cross_entropy(text, tokens[:, 1:4]) + 7 * F.cross_entropy(image, 13 + tokens[:, 4:])) / 8


@pytest.mark.parametrize("sandwich", [False, True])
def test_loss_and_gradients_equal_a_plain_models(sandwich):
    model, tokens = small(sandwich_norm=sandwich)
    sums = model(tokens)
    losses = [(sums["text_loss"] / 6 + 7 * sums["image_loss"] / 32) / 8, plain_loss(model, tokens, sandwich)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize("setting", ["dropout", "attention_dropout", "mlp_dropout"])
def test_dropout_acts_in_training_only(setting):
    (plain, tokens), (model, _) = small(), small(**{setting: 0.5})
    assert model(tokens)["image_loss"] != plain(tokens)["image_loss"] == model.eval()(tokens)["image_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("primed", [0, 7])
def test_the_cache_gives_the_tokens_of_full_passes(primed):
    model, tokens = small(sandwich_norm=True)
    given = tokens[:, : 4 + primed]
    cached, uncached = (generate(model, given, 16 - primed, seed=[3, 4], cached=on) for on in (True, False))
    assert cached.tolist() == uncached.tolist()
    assert cached[1:].tolist() == generate(model, given[1:], 16 - primed, seed=[4]).tolist()
    assert len(cached.unique()) > 2


def test_a_constant_loss_halves_the_rate_as_the_original_schedule_does():
    rates = [3e-4 * plateau_factor([1.0] * epochs, DalleOptim()) for epochs in range(220)]
    assert [epoch for epoch in range(1, 220) if rates[epoch] < rates[epoch - 1]] == list(range(12, 181, 21))
    assert (rates[12], rates[-1]) == pytest.approx((1.5e-4, 1e-6))


def test_the_plateau_rule_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 3e-4)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=2, cooldown=3, min_lr=1e-6
    )
    losses = (1 + 0.001 * torch.randn(90, generator=torch.Generator().manual_seed(1)).cumsum(0)).tolist()
    for epoch, loss in enumerate(losses, 1):
        theirs.step(loss)
        factor = plateau_factor(losses[:epoch], DalleOptim(plateau_patience=2, plateau_cooldown=3))
        assert 3e-4 * factor == pytest.approx(optimizer.param_groups[0]["lr"])
    assert factor < 0.1
