"""The model's own kernels beside plain PyTorch, and cached decoding beside uncached."""

import pytest
import torch
import torch.nn.functional as F

from runyard.nn import linear, loss
from runyard.nn.activations import activate
from runyard.nn.architecture import Architecture
from runyard.nn.attention import attend, rotate
from runyard.nn.decoding import choose_tokens, generate
from runyard.nn.kernels import cpu_gelu
from runyard.nn.kernels.cpu_attention import banded_causal_attention
from runyard.nn.models import gpt
from runyard.nn.models.gpt import GPT
from runyard.nn.norms import EPSILON, rms_normalize

MODERN = {
    "positions": "rotary",
    "norm": "rms",
    "qk_norm": True,
    "activation": "relu2",
    "token_shift": True,
    "ngrams": 4,
    "bias": False,
    "tie_embeddings": False,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_model(options):
    model = GPT(Architecture(vocab_size=50, context=12, layers=2, width=16, heads=2, **options)).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return model


def assert_same_function(ours, reference, *inputs, **tolerances):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = [function(*inputs) for function in (ours, reference)]
    upstream = torch.randn_like(outputs[0])
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in outputs]
    torch.testing.assert_close(*results, **tolerances)


@pytest.mark.parametrize("vocabulary", [7, 64, 1000])
@pytest.mark.parametrize("rows_at_a_time", [4, 1000])
def test_the_chunked_loss_is_cross_entropy(monkeypatch, vocabulary, rows_at_a_time):
    monkeypatch.setattr(loss, "_CPU_CHUNK", rows_at_a_time * vocabulary)
    monkeypatch.setattr(loss, "_CPU_BLOCK", 3 * vocabulary)
    targets = torch.randint(vocabulary, (2, 11))
    targets[1, 4:] = loss.IGNORE
    assert_same_function(
        lambda hidden, weight: loss.linear_cross_entropy(hidden, weight, targets),
        lambda hidden, weight: F.cross_entropy((hidden @ weight.T).mT, targets, reduction="sum"),
        torch.randn(2, 11, 8),
        torch.randn(vocabulary, 8),
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("vocabulary", [7, 1000])
def test_the_chunked_loss_takes_a_bias_and_smoothing(monkeypatch, vocabulary):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 4 * vocabulary)
    targets = torch.randint(vocabulary, (11,))
    targets[5] = loss.IGNORE
    inputs = torch.randn(11, 8), torch.randn(vocabulary, 8), torch.randn(vocabulary)

    def plain(*inputs):
        return F.cross_entropy(F.linear(*inputs), targets, reduction="none", label_smoothing=0.1)

    assert_same_function(
        lambda hidden, weight, bias: loss.linear_cross_entropy(hidden, weight, targets, bias, 0.1),
        lambda *inputs: plain(*inputs).sum(),
        *inputs,
        rtol=1e-5,
        atol=1e-5,
    )
    torch.testing.assert_close(
        loss.token_cross_entropies(*inputs[:2], targets, inputs[2], 0.1), plain(*inputs)
    )


def test_logits_far_from_zero_cost_no_accuracy_in_bf16():
    hidden, weight = torch.randn(500, 16).bfloat16(), (torch.randn(99, 16) / 4).bfloat16()
    hidden[:, 0], weight[:, 0] = 200, -1
    targets = torch.randint(99, (500,))
    exact = F.cross_entropy(hidden.float() @ weight.float().T, targets)
    assert abs(loss.linear_cross_entropy(hidden, weight, targets) / 500 - exact) < 1e-3


@pytest.mark.parametrize("length", [2, 128, 300])
def test_banded_attention_is_causal_attention(length):
    assert_same_function(
        banded_causal_attention,
        lambda *parts: F.scaled_dot_product_attention(*parts, is_causal=True),
        *(torch.randn(2, length, 3, 8, dtype=torch.float64).transpose(1, 2) for _ in range(3)),
    )


def test_rms_norm_and_squared_relu_are_their_formulas():
    assert_same_function(rms_normalize, lambda x: F.rms_norm(x, (9,), eps=EPSILON), torch.randn(4, 5, 9))
    assert_same_function(lambda x: activate("relu2", x), lambda x: x.relu() ** 2, torch.randn(4, 9))


@pytest.mark.parametrize("spread", [1, 50])
def test_the_cpus_gelu_layer_is_pytorchs(monkeypatch, spread):
    monkeypatch.setattr(cpu_gelu, "_BLOCK", 100)
    inputs = spread * torch.randn(2, 9, 32), torch.randn(8, 32) / spread, torch.randn(8)
    assert_same_function(
        cpu_gelu.gelu_then_linear,
        lambda x, weight, bias: F.linear(F.gelu(x, approximate="tanh"), weight, bias),
        *inputs,
        rtol=1e-5,
        atol=1e-5 * spread,
    )


@pytest.mark.parametrize("frozen", [None, "embed", "blocks.0.mlp.down"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_a_large_models_shortcuts_give_the_same_gradients(monkeypatch, frozen, dtype, tolerance):
    model = random_model({}).to(dtype)
    if frozen:
        model.get_submodule(frozen).requires_grad_(False)
    tokens, targets = torch.randint(9, (2, 3, 12))  # so that most tokens repeat

    def gradients():
        model.zero_grad()
        for _ in range(2):
            model(tokens, targets)["loss"].backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    plain = gradients()
    monkeypatch.setattr(gpt, "_LARGE_TABLE", 0)
    monkeypatch.setattr(cpu_gelu, "_BLOCK", 100)
    short = gradients()
    assert short.keys() == plain.keys()
    for name, gradient in plain.items():
        assert (short[name] - gradient).norm() <= tolerance * gradient.norm(), name


def test_rotation_is_multiplication_by_a_complex_phase():
    x = torch.randn(2, 5, 8)
    phases = torch.exp(1j * torch.arange(3, 8)[:, None] * 10000 ** (-torch.arange(4) / 4))
    turned = torch.complex(*x.chunk(2, -1)) * phases
    torch.testing.assert_close(rotate(x, start=3), torch.cat([turned.real, turned.imag], -1))


def test_a_mask_and_earlier_keys_combine_with_causality():
    queries, keys, values = torch.randn(1, 1, 2, 4), torch.randn(1, 1, 4, 4), torch.randn(1, 1, 4, 4)
    mixed = attend(queries, keys, values, causal=True, mask=torch.tensor([True, False, True, True]))
    for row, visible in enumerate([[0, 2], [0, 2, 3]]):
        shares = (keys[0, 0, visible] @ queries[0, 0, row] / 2).softmax(0)
        torch.testing.assert_close(mixed[0, 0, row], shares @ values[0, 0, visible])


@pytest.mark.parametrize("options", [{}, MODERN], ids=["gpt2", "modern"])
def test_the_cache_gives_the_logits_of_a_whole_pass(options):
    model, tokens = random_model(options), torch.randint(50, (2, 12))
    cache = model.new_cache(12)
    with torch.no_grad():  # no part has seen its future, so this shows causality too
        parts = [model.head.logits(model.hidden(part, cache)) for part in tokens.split([5, 1, 4, 1, 1], 1)]
        torch.testing.assert_close(torch.cat(parts, 1), model.logits(tokens))


@pytest.mark.parametrize("options", [{}, MODERN], ids=["gpt2", "modern"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 9, "top_p": 0.9}, {"temperature": 2}])
@pytest.mark.parametrize("given", [1, 20])
def test_cached_and_uncached_sampling_agree_past_the_context(options, sampling, given):
    model, prompts = random_model(options), torch.randint(50, (3, given))
    cached, uncached = (generate(model, prompts, 30, seed=5, cached=on, **sampling) for on in (True, False))
    assert cached.tolist() == uncached.tolist()
    if sampling.get("temperature") != 0:
        assert generate(model, prompts, 30, seed=6, **sampling).tolist() != cached.tolist()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "shares"),
    [
        (1, None, 1, [1, 4, 2, 3, 0]),
        (0.5, None, 1, [1, 16, 4, 9, 0]),
        (1, 2, 1, [0, 4, 0, 3, 0]),
        (1, 99, 0.75, [0, 4, 2, 3, 0]),
        (1, None, 0.01, [0, 1, 0, 0, 0]),
        (1e-300, None, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_k, top_p, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3, 0.0]).log().expand(20_000, 5)
    chosen = choose_tokens(logits, torch.rand(20_000, dtype=torch.float64), temperature, top_k, top_p)
    found, expected = chosen.bincount(minlength=5) / 20_000, torch.tensor(shares) / sum(shares)
    torch.testing.assert_close(found, expected, rtol=0.06, atol=0)


@pytest.mark.parametrize(("rows", "threads"), [(1, 1), (1, 3), (5, 1)])
def test_products_of_few_rows_are_linear_layers(monkeypatch, rows, threads):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(linear, "_has_few_rows", lambda *_: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(rows, 2, 9)[:, -1:], torch.randn(50, 9), torch.randn(50)
    with torch.no_grad():
        torch.testing.assert_close(linear.linear(x, weight, bias), F.linear(x, weight, bias))
        torch.testing.assert_close(linear.linear(x[:, 0], weight), F.linear(x[:, 0], weight))


def test_the_chunked_loss_works_under_autocast(monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 4 * 600)
    targets = torch.randint(600, (11,))
    assert_same_function(
        torch.autocast("cpu", torch.bfloat16)(lambda x, w, b: loss.linear_cross_entropy(x, w, targets, b)),
        lambda *inputs: F.cross_entropy(F.linear(*inputs), targets, reduction="sum"),
        *(torch.randn(shape) / 2 for shape in ((11, 8), (600, 8), (600,))),
        rtol=0.03,
        atol=0.03,
    )


def test_the_sum_over_many_tokens_does_not_overflow_float16():
    hidden, weight = torch.full((4000, 4), 50.0).half(), torch.zeros(2, 4).half().requires_grad_()
    (loss.linear_cross_entropy(hidden, weight, torch.zeros(4000, dtype=torch.long)) / 4000).backward()
    torch.testing.assert_close(weight.grad[:, 0].float(), torch.tensor([-25.0, 25.0]), rtol=0.01, atol=0)


def test_a_token_is_embedded_with_the_ngrams_that_end_in_it():
    ngrams = random_model({"ngrams": 3, "ngram_rows": 101}).embed.ngrams
    # Before the first token stands 0, and each id counts from 1. Checkpoints depend on this hash.
    ending = [[(0, 6), (0, 0, 6)], [(6, 1), (0, 6, 1)], [(1, 50), (6, 1, 50)], [(50, 8), (1, 50, 8)]]

    def row(ids):
        return sum(id_ * 1_000_003**power for power, id_ in enumerate(ids[::-1])) % (2**31 - 1) % 101

    expected = torch.stack([sum(ngrams.table.weight[row(ids)] for ids in found) for found in ending])
    torch.testing.assert_close(ngrams(torch.tensor([[5, 0, 49, 7]]))[0], expected)


def test_the_ngram_table_adds_no_operations():
    assert random_model({"ngrams": 3}).operations_per_token == random_model({}).operations_per_token
