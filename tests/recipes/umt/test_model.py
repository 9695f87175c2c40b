"""The model beside PyTorch's own Transformer layers, what it shares, and its decoding."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runyard.nn.beam import beam_search
from runyard.recipes.umt.model import Translator, Writer, sinusoids
from runyard.recipes.umt.settings import Decoding, TranslatorShape
from runyard.recipes.umt.texts import END, PAD, UNKNOWN
from runyard.recipes.umt.translating import length_limit, padded, paired, translate

SOURCES = [[14, 15, 16, 14, 15], [16], [15, 14, 14], []]
TARGETS = [[16, 15], [14, 14, 15, 16], [15], [14]]


def new_model(seed=0, size=17, languages=2, **shape):
    torch.manual_seed(seed)
    model = Translator(TranslatorShape(**{"layers": 2, "width": 16, "heads": 2, **shape}), [size] * languages)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return model


def pytorch_layer(block, pre_norm):
    is_decoder = hasattr(block, "cross")
    kind = nn.TransformerDecoderLayer if is_decoder else nn.TransformerEncoderLayer
    layer = kind(16, 2, 64, dropout=0, batch_first=True, norm_first=pre_norm)
    layer.linear1, layer.linear2, layer.norm1 = block.mlp.up, block.mlp.down, block.attention_norm
    attention = layer.self_attn
    attention.in_proj_weight, attention.in_proj_bias = block.attention.qkv.parameters()
    attention.out_proj, layer.norm2 = block.attention.out, block.mlp_norm
    if is_decoder:
        layer.norm2, layer.norm3, cross = block.cross_norm, block.mlp_norm, layer.multihead_attn
        parts = zip(block.cross.query.parameters(), block.cross.key_value.parameters(), strict=True)
        cross.in_proj_weight, cross.in_proj_bias = (nn.Parameter(torch.cat(pair)) for pair in parts)
        cross.out_proj = block.cross.out
    return layer


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_loss_is_that_of_pytorchs_layers_one_sentence_at_a_time(pre_norm):
    private = {"private_encoder_layers": 1, "private_decoder_layers": 1}
    model = new_model(pre_norm=pre_norm, share_embeddings=False, share_output=False, **private)
    positions, expected = sinusoids(9, 16, torch.device("cpu"), torch.float32), 0
    for source, target in zip(SOURCES, TARGETS, strict=True):
        source, target = torch.tensor([6, *source, END]), torch.tensor([5, *target, END])
        memory = 4 * model.encoder.tables[1](source) + positions[: len(source)]
        for blocks in model.encoder.layers:
            memory = pytorch_layer(blocks[1], pre_norm)(memory)
        x = 4 * model.decoder.tables[0](target[:-1]) + positions[: len(target) - 1]
        for blocks in model.decoder.layers:
            x = pytorch_layer(blocks[0], pre_norm)(
                x, memory, nn.Transformer.generate_square_subsequent_mask(len(x))
            )
        logits = F.linear(x, model.output(0).table.weight, model.output(0).bias)
        expected += F.cross_entropy(logits, target[1:], reduction="sum")
    batch = paired(SOURCES, TARGETS, (1, 0))
    torch.testing.assert_close(batch.run(model)["loss"], expected)
    assert batch.count == 12


def test_the_layers_next_to_the_latent_space_are_the_shared_ones():
    model = new_model(languages=3, layers=3, private_encoder_layers=1, private_decoder_layers=2)
    assert [len(set(blocks)) for blocks in model.encoder.layers] == [3, 1, 1]
    assert [len(set(blocks)) for blocks in model.decoder.layers] == [1, 3, 3]


@pytest.mark.parametrize(("languages", "output"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("halves", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_every_way_to_share_tables(languages, output, halves, tied):
    model = new_model(
        languages=3,
        share_embeddings=languages,
        share_output=output,
        tie_encoder_decoder=halves,
        tie_output=tied,
    )
    tables = (1 if languages else 3) * (1 if halves else 2) + (0 if tied else 1 if output else 3)
    shapes = [tuple(weight.shape) for weight in model.parameters()]
    assert (shapes.count((17, 16)), shapes.count((17,))) == (tables, 1 if output else 3)
    assert (model.output(2).table is model.decoder.tables[2]) == tied


def test_a_new_model_starts_as_the_originals_does():
    torch.manual_seed(0)
    model = Translator(TranslatorShape(layers=1, width=64), [500, 500]).requires_grad_(False)
    table, block = model.encoder.tables[0].weight, model.decoder.layers[0][0]
    assert (float(table.std()), float(table[PAD].norm())) == pytest.approx((1 / 8, 0), abs=0.003)
    for layer, fans in (
        (block.attention.qkv, 256),
        (block.cross.query, 256),
        (block.cross.out, 128),
        (block.mlp.up, 320),
    ):
        assert float(layer.weight.abs().max()) == pytest.approx((6 / fans) ** 0.5, rel=0.01)
        assert not layer.bias.any()


def test_translations_do_not_depend_on_the_cache_the_batch_or_dropout():
    model = new_model(seed=3, language_vectors=True, dropout=0.5)
    model.output(1).bias.data[END] -= 0.5
    together = translate(model, SOURCES, (0, 1), Decoding())
    assert len(set(map(len, together))) > 2
    assert together == translate(model, SOURCES, (0, 1), Decoding(), cached=False)
    assert together == [translate(model, [ids], (0, 1), Decoding())[0] for ids in SOURCES]
    assert model.training


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_translation_ends_at_its_limit_and_has_no_special_token(beam_size):
    model = new_model()
    model.output(1).bias.data[:14] = 50
    model.output(1).bias.data[END] = -50
    with_unknown, without = (
        translate(model, SOURCES, (0, 1), Decoding(beam_size=beam_size, unknown=unknown))
        for unknown in (True, False)
    )
    assert [len(ids) + 2 for ids in without] == [length_limit(len(ids) + 2) for ids in SOURCES]
    assert min(itertools.chain(*without)) >= 14
    assert set(itertools.chain(*with_unknown)) == {UNKNOWN}


def searched(model, beam_size, limits, length_penalty=1.0):
    encoded = model.encode(torch.from_numpy(padded(SOURCES, 0)), 0)
    task = {"condition": encoded, "end": END, "limits": torch.tensor(limits), "banned": {*range(14)} - {END}}
    return beam_search(
        Writer(model, 1), torch.full((4, 1), 6), beam_size=beam_size, length_penalty=length_penalty, **task
    )


@pytest.mark.slow
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@torch.no_grad()
def test_a_wide_beam_matches_exhaustive_search(length_penalty):
    limits, beats_greedy = [4, 3, 4, 2], False
    for seed in range(3):
        model = new_model(seed, layers=1).eval()
        expected = []
        for source, limit in zip(SOURCES, limits, strict=True):
            candidates = [
                list(ids) for size in range(limit) for ids in itertools.product((14, 15, 16), repeat=size)
            ]
            costs = [
                float(paired([source], [ids], (0, 1)).run(model)["loss"]) / (len(ids) + 1) ** length_penalty
                for ids in candidates
            ]
            expected.append(candidates[costs.index(min(costs))])
        assert searched(model, 40, limits, length_penalty) == expected
        beats_greedy |= searched(model, 1, limits, length_penalty) != expected
    assert beats_greedy


@pytest.mark.parametrize("seed", range(4))
def test_a_beam_of_one_is_greedy_and_a_narrow_one_ignores_the_batch(seed):
    model = new_model(seed).eval()
    assert searched(model, 1, [9] * 4) == translate(
        model, SOURCES, (0, 1), Decoding(unknown=False), most_pieces=8
    )
    narrow = Decoding(beam_size=3)
    assert translate(model, SOURCES, (0, 1), narrow) == [
        translate(model, [ids], (0, 1), narrow)[0] for ids in SOURCES
    ]
