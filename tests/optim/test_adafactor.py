import copy

import numpy as np
import pytest
import torch

from runyard.optim.adafactor import Adafactor, second_moment_decay


def take_step(optimizer, params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.as_tensor(grad, dtype=param.dtype)
    optimizer.step()


def random_tensors(seed, scale=1.0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(5, 7), (7,), (2, 3, 4), ()]
    return [(scale * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def test_decay_reference_values():
    powers = [second_moment_decay(step, "pow") for step in (0, 1, 2, 9)]
    assert powers == pytest.approx([0, 0.425651, 0.584756, 0.841511], abs=1e-6)
    like_adam = [second_moment_decay(step, "adam", beta2=0.999) for step in (0, 1, 2)]
    assert like_adam == pytest.approx([0, 0.499750, 0.666333], abs=1e-6)


def test_two_reference_steps():
    weight = torch.tensor([[1.0, 2], [3, 4]])
    optimizer = Adafactor([weight], lr=0.01)
    take_step(optimizer, [weight], [[[0.1, -0.2], [0.3, 0.4]]])
    assert weight.flatten().tolist() == pytest.approx([0.978787, 2.03, 2.971540, 3.973167], abs=1e-6)
    take_step(optimizer, [weight], [[[-0.5, 0.1], [0.2, 0]]])
    assert weight.flatten().tolist() == pytest.approx([1.018290, 2.018015, 2.953395, 3.973167], abs=1e-6)


@pytest.mark.parametrize("beta1", [0.0, 0.9])
@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_matches_transformers(beta1, scale):
    from transformers.optimization import Adafactor as Reference

    ours, theirs = random_tensors(0), random_tensors(0)
    optimizer = Adafactor(ours, lr=0.05, beta1=beta1)
    reference = Reference(theirs, lr=0.05, beta1=beta1 or None, relative_step=False, scale_parameter=True)
    for step in range(1, 8):
        take_step(optimizer, ours, random_tensors(step, scale))
        take_step(reference, theirs, random_tensors(step, scale))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_weight_decay_comes_first_and_adam_decay_is_used():
    weight = torch.tensor([3.0, -4.0], dtype=torch.float64)
    optimizer = Adafactor([weight], lr=0.1, weight_decay=0.5, decay_type="adam", beta2=0.9)
    expected, square = np.array([3.0, -4.0]), 0.0
    for decay, grad in [(0.0, np.array([1.0, 2.0])), (0.9 * 0.1 / 0.19, np.array([0.5, -0.1]))]:
        take_step(optimizer, [weight], [grad])
        square = decay * square + (1 - decay) * grad**2
        expected *= 0.95
        expected -= 0.1 * np.sqrt(np.mean(expected**2)) * grad / np.sqrt(square)
    np.testing.assert_allclose(weight, expected, rtol=1e-12)


def test_zero_weights_move_and_unused_rows_stay():
    weight = torch.zeros(2, 2)
    take_step(Adafactor([weight], lr=1.0), [weight], [[[1e9, -1e9], [0, 0]]])
    torch.testing.assert_close(weight, torch.tensor([[-1e-3, 1e-3], [0, 0]]))


def test_state_of_a_matrix_is_a_row_and_a_column_and_the_gradient_is_kept():
    weight = torch.ones(30, 50)
    optimizer = Adafactor([weight], lr=0.1)
    take_step(optimizer, [weight], [torch.full((30, 50), 2.0)])
    assert sum(value.numel() for value in optimizer.state[weight].values()) == 30 + 50 + 1
    assert weight.grad.eq(2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_continues_exactly_from_its_state(dtype):
    unbroken = random_tensors(0, dtype=dtype)
    first = Adafactor(unbroken, lr=0.1, beta1=0.5)
    take_step(first, unbroken, random_tensors(1))
    resumed = [param.clone() for param in unbroken]
    second = Adafactor(resumed, lr=1.0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    take_step(first, unbroken, random_tensors(2))
    take_step(second, resumed, random_tensors(2))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("wrong", [{"lr": -1}, {"beta1": 1}, {"beta2": -0.1}, {"decay_type": "none"}])
def test_refuses_wrong_settings(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Adafactor([torch.ones(1)], **{"lr": 0.1, **wrong})
