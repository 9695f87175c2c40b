"""The block beside PyTorch's own layers, flat beside padded, and decoding that ends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runyard.nn.architecture import BlockShape
from runyard.nn.attention import Encoded, attend
from runyard.nn.blocks import Block, BlockCache
from runyard.nn.decoding import before_end, generate, select_rows
from runyard.nn.unpad import Unpadded

WIDTH, END = 16, 3
TORCH_NAMES = {
    "attention.qkv.": "self_attn.in_proj_",
    "attention.out.": "self_attn.out_proj.",
    "cross.out.": "multihead_attn.out_proj.",
    "mlp.up.": "linear1.",
    "mlp.down.": "linear2.",
    "attention_norm.": "norm1.",
    "cross_norm.": "norm2.",
    "mlp_norm.": "norm3.",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_block(**options):
    block = Block(BlockShape(width=WIDTH, heads=2, **options))
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.4)
    return block


def present(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def encoded(*lengths):
    return Encoded(torch.randn(len(lengths), max(lengths), WIDTH), present(*lengths))


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize(("activation", "torch_name"), [("relu", "relu"), ("exact_gelu", "gelu")])
def test_a_block_with_cross_attention_is_pytorchs_decoder_layer(post_norm, activation, torch_name):
    block = random_block(
        cross_attention=True, post_norm=post_norm, activation=activation, mlp_width=24, norm_epsilon=0.1
    )
    reference = nn.TransformerDecoderLayer(
        WIDTH, 2, 24, 0.0, torch_name, layer_norm_eps=0.1, batch_first=True, norm_first=not post_norm
    )
    own, weights = block.state_dict(), {}
    for kind in ("weight", "bias"):
        weights |= {theirs + kind: own[ours + kind] for ours, theirs in TORCH_NAMES.items()}
        parts = [own[f"cross.{part}.{kind}"] for part in ("query", "key_value")]
        weights[f"multihead_attn.in_proj_{kind}"] = torch.cat(parts)
    reference.load_state_dict(weights)
    x, source, future = torch.randn(3, 5, WIDTH), encoded(7, 2, 4), torch.ones(5, 5).triu(1).bool()
    expected = reference(x, source.states, future, memory_key_padding_mask=~source.present)
    torch.testing.assert_close(block(x, encoded=source), expected)


@pytest.mark.parametrize("lengths", [(20, 1, 7, 13), (5, 5), (4, 3)])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_give_what_each_gives_alone(lengths, causal):
    block, there = random_block(causal=causal, cross_attention=True), present(*lengths)
    x, slots = torch.randn(*there.shape, WIDTH, requires_grad=True), torch.randn(len(lengths), WIDTH)
    unpadded, source = Unpadded(there), encoded(*reversed(lengths))
    flat = block(unpadded.unpad(x), unpadded=unpadded, slot=slots, encoded=source)
    assert len(flat) < sum(lengths) + 16
    alone = [
        block(x[[row], :length], slot=slots[[row]], encoded=source[[row]])[0]
        for row, length in enumerate(lengths)
    ]
    results = [
        (output, *torch.autograd.grad(output.sin().sum(), [x, *block.parameters()]))
        for output in (unpadded.pad(flat)[there], torch.cat(alone))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    first = block(unpadded.unpad(x), unpadded=unpadded, slot=slots, encoded=source, first_only=True)
    torch.testing.assert_close(first, torch.stack([each[0] for each in alone]))


def test_the_slot_is_one_more_key_and_value_and_each_token_still_sees_itself():
    attention, x, slot = random_block().attention, torch.randn(1, 3, WIDTH), torch.randn(1, WIDTH)
    queries, keys, values = attention.qkv(x[0]).chunk(3, -1)
    keys, values = torch.cat([slot, keys]), torch.cat([slot, values])
    for place, found in enumerate(attention(x, slot=slot)[0]):
        heads = [
            (keys[: place + 2, head] @ queries[place, head] / 8**0.5).softmax(0) @ values[: place + 2, head]
            for head in (slice(0, 8), slice(8, 16))
        ]
        torch.testing.assert_close(found, attention.out(torch.cat(heads)))


def test_short_attention_in_bf16_is_attention():
    parts = [torch.randn(3, 2, 6, 8).bfloat16().requires_grad_() for _ in range(3)]
    mask = present(6, 1, 4)[:, None, None, :]
    expected = F.scaled_dot_product_attention(*(part.float() for part in parts), mask)
    torch.testing.assert_close(attend(*parts, causal=False, mask=mask).float(), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("kind", ["residual_dropout", "attention_dropout", "activation_dropout"])
def test_each_dropout_acts_in_training_only(kind):
    block, plain, x = random_block(**{kind: 0.5}), random_block(), torch.randn(2, 5, WIDTH)
    plain.load_state_dict(block.state_dict())
    assert not torch.allclose(block(x), plain(x), atol=1e-2)
    torch.testing.assert_close(block.eval()(x), plain(x))


@pytest.mark.parametrize("options", [{}, {"token_shift": True, "rotary": True}])
@torch.no_grad()
def test_a_cache_follows_its_rows_when_they_are_dropped_and_repeated(options):
    block, cache, rows = (
        random_block(cross_attention=True, **options),
        BlockCache(7),
        torch.tensor([2, 0, 2, 2]),
    )
    x, slots, source = torch.randn(3, 6, WIDTH), torch.randn(3, WIDTH), encoded(5, 1, 3)
    block(x[:, :4], cache, slot=slots, encoded=source)
    select_rows([cache], rows)
    unread = Encoded(source.states[rows] * torch.nan, source.present[rows])  # its keys are cached
    continued = block(x[rows, 4:], cache, slot=slots[rows], encoded=unread)
    torch.testing.assert_close(continued, block(x, slot=slots, encoded=source)[rows, 4:])


class Translator(nn.Module):
    context = 100

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 9)
        self.block = random_block(cross_attention=True, rotary=True, post_norm=True)
        self.batch_sizes = []

    def new_cache(self, capacity):
        return [BlockCache(capacity)]

    def next_logits(self, tokens, cache, source):
        self.batch_sizes.append(len(tokens))
        return self.head(self.block(self.tokens(tokens), cache and cache[0], encoded=source)[:, -1]) * 4


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_end_alone_and_leave_the_batch(temperature):
    model, source, prompts = Translator(), encoded(5, 1, 3, 4, 2, 6), torch.randint(9, (6, 2))
    limits, seeds = torch.tensor([1, 12, 4, 99, 9, 12]), list(range(6))
    options = {"temperature": temperature, "banned": [0]}
    found = generate(model, prompts, 12, condition=source, end=END, limits=limits, seed=seeds, **options)
    sentences = before_end(found, END)
    assert sum(model.batch_sizes) == sum(len(sentence) + 1 for sentence in sentences)
    assert len({len(sentence) for sentence in sentences}) > 2
    assert 0 not in found
    for row, sentence in enumerate(sentences):
        endless = generate(model, prompts[[row]], 12, condition=source[[row]], seed=row, **options)
        endless[0, min(limits[row], 12) - 1] = END
        assert [sentence] == before_end(endless, END)
    uncached = generate(
        model, prompts, 12, condition=source, end=END, limits=limits, seed=seeds, cached=False, **options
    )
    assert uncached.tolist() == found.tolist()
