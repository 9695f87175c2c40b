"""The Triton kernels and CUDA graphs beside plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from runyard.nn import kernels, loss
from runyard.nn.architecture import Architecture
from runyard.nn.models.gpt import GPT
from runyard.train.device.compile import compile_blocks
from runyard.train.device.cuda_graphs import Replayer
from runyard.train.device.hardware import Hardware, seed_generators

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def activated(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    Hardware("cuda", "bf16", 1).activate()
    torch.manual_seed(0)


def needs(kernel):
    if kernel not in kernels.loaded:
        pytest.skip(f"{kernel} is not used on this GPU")
    return kernels.loaded[kernel]


def with_gradients(function, inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))


def assert_near(ours, exact, dtype):
    for own, other in zip(ours, exact, strict=True):
        assert (own.double() - other.double()).norm() / other.double().norm() < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("vocabulary", "smoothing"), [(65, 0.0), (4100, 0.1), (50257, 0.0)])
def test_the_loss_is_cross_entropy(monkeypatch, dtype, vocabulary, smoothing):
    needs("cross_entropy")
    monkeypatch.setattr(loss, "_KERNEL_CHUNK", 200 * vocabulary)
    targets = torch.randint(vocabulary, (333,), device="cuda")
    targets[:3] = torch.tensor([loss.IGNORE, 0, vocabulary - 1])
    shapes = (333, 32), (vocabulary, 32), (vocabulary,)
    inputs = [(torch.randn(shape, device="cuda") / 2).to(dtype) for shape in shapes]
    exact, upstream = [tensor.double() for tensor in inputs], torch.tensor(0.25, device="cuda")

    def ours(hidden, weight, bias):
        return loss.linear_cross_entropy(hidden, weight, targets, bias, smoothing)

    def each(*inputs):
        return F.cross_entropy(F.linear(*inputs), targets, reduction="none", label_smoothing=smoothing)

    wanted = with_gradients(lambda *inputs: each(*inputs).sum(), exact, upstream)
    assert_near(with_gradients(ours, inputs, upstream), wanted, dtype)
    scored = loss.token_cross_entropies(*inputs[:2], targets, inputs[2], smoothing)
    assert_near([scored], [each(*exact)], dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [64, 320, 1024])
def test_attention_is_causal_attention_and_repeatable(dtype, length):
    kernel = needs("causal_attention")
    qkv = (1.5 * torch.randn(3, length, 3, 5, 64, device="cuda")).to(dtype)
    upstream = torch.randn(3, length, 5, 64, device="cuda").to(dtype)

    def plain(qkv):
        return F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)

    first, second = (with_gradients(lambda qkv: kernel(qkv)[0], [qkv], upstream) for _ in range(2))
    output, gradient = with_gradients(plain, [qkv.double()], upstream)
    assert_near([first[0], *first[1].unbind(2)], [output, *gradient.unbind(2)], dtype)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "has_bias"), [(torch.bfloat16, True), (torch.float16, False)])
def test_the_gelu_layer_is_two_linear_layers_around_gelu(dtype, has_bias):
    kernel = needs("gelu_layer")
    shapes = [(3, 77, 192), (320, 192), (192, 320), *[(320,), (192,)] * has_bias]
    inputs = [(torch.randn(shape, device="cuda") * 0.35).to(dtype) for shape in shapes]
    upstream = torch.randn(shapes[0], device="cuda").to(dtype)

    def ours(x, up, down, up_bias=None, down_bias=None):
        return kernel(x, up, up_bias, down, down_bias)

    def plain(x, up, down, up_bias=None, down_bias=None):
        return F.linear(F.gelu(F.linear(x, up, up_bias), approximate="tanh"), down, down_bias)

    exact = with_gradients(plain, [tensor.double() for tensor in inputs], upstream)
    assert_near(with_gradients(ours, inputs, upstream), exact, dtype)


def test_a_compiled_model_with_kernels_gives_the_gradients_of_a_plain_one(monkeypatch):
    needs("cross_entropy")
    model = GPT(Architecture(vocab_size=300, context=256, layers=2, width=128, heads=2)).cuda().half()
    tokens, targets = torch.randint(300, (2, 4, 256), device="cuda")

    def gradients():
        found = torch.autograd.grad(model(tokens, targets)["loss"], list(model.parameters()))
        return [torch.cat([gradient.flatten() for gradient in found])]

    with monkeypatch.context() as patch:
        patch.setattr(kernels, "loaded", {})
        plain = gradients()
    compile_blocks(model, fixed_shapes=True)
    assert_near(gradients(), plain, torch.bfloat16)


@pytest.mark.parametrize("options", [{}, {"positions": "rotary", "norm": "rms", "token_shift": True}])
def test_a_replay_gives_the_bits_of_the_pass(options):
    shape = Architecture(vocab_size=300, context=128, layers=2, width=128, heads=2, **options)
    model = GPT(shape, dropout=0.1).cuda().bfloat16()
    batches = [torch.randint(300, (2, size, 128), device="cuda") for size in (4, 4, 4, 3) * 4]
    calls = []

    def work(inputs):
        calls.append(None)
        total = model(**inputs)["loss"]
        total.backward()
        return {"loss": total.detach()}

    def train(run):
        results = []
        for index, (tokens, targets) in enumerate(batches):
            seed_generators(index)
            results.append(run(work, {"tokens": tokens, "targets": targets})["loss"])
            if index % 4 == 3:
                results += [weight.grad.clone() for weight in model.parameters()]
                model.zero_grad()
        return results

    replayed = train(Replayer(model.parameters()).run)
    assert len(calls) == 4  # each of the two shapes, run once and recorded once
    torch.testing.assert_close(replayed, train(lambda work, inputs: work(inputs)), rtol=0, atol=0)
