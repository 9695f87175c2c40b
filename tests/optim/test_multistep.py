import io

import pytest
import torch

from runyard.optim.multistep import MultistepAdam, tensorflow_adam_update

GRADIENTS = [
    [0.1, 0.1, 0.01, 0.01],
    [0.2, -0.1, 0.02, 0.02],
    [0.3, 0.1, -0.04, 0.04],
    [0.4, -0.1, -0.04, 0.06],
]
AFTER_ROUNDS_1_AND_3 = {
    1: ([-8.999990, -7.999990, -6.999900, -5.999900], [-28.999977, -27.999977, -26.999771, -25.999771]),
    2: ([-8.999993, 2, -6.999933, -5.999933], [-28.999985, 2, -26.999847, -25.999847]),
    3: ([-8.999995, -7.999970, 12.999700, -5.999957], [-28.999989, -27.999931, 32.999313, -25.999902]),
    4: ([-8.999996, 2, 12.999920, -5.999969], [-28.999991, 2, 32.999817, -25.999930]),
}


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def call(optimizer, weight, grad):
    weight.grad = None if grad is None else torch.as_tensor(grad, dtype=weight.dtype)
    optimizer.step()
    return weight.tolist()


@pytest.mark.parametrize("n", AFTER_ROUNDS_1_AND_3)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 6e-7), (torch.float32, 1e-5)])
def test_the_cases_of_tensor2tensor(n, dtype, tolerance):
    weight = torch.tensor([1, 2, 3, 4], dtype=dtype)
    optimizer = MultistepAdam([weight], lr=10, betas=(0.2, 0.99), n=n)
    seen = [call(optimizer, weight, grad) for grad in GRADIENTS[:n] * 3]
    first, third = AFTER_ROUNDS_1_AND_3[n]
    assert seen[n - 1] == pytest.approx(first, abs=tolerance)
    assert seen[-1] == pytest.approx(third, abs=tolerance)
    assert optimizer.state[weight]["step"] == 3


def test_weights_and_moments_between_updates():
    weight = double(1.0)
    optimizer = MultistepAdam([weight], lr=0.1, n=2)
    seen = [call(optimizer, weight, grad) for grad in (1, 3, -2)]
    state = optimizer.state[weight]
    assert (state["exp_avg"].item(), state["exp_avg_sq"].item()) == pytest.approx((0.2, 0.004))
    seen += [call(optimizer, weight, grad) for grad in (1, 0.5, 0.5)]
    assert seen == pytest.approx([1, 0.90000002, 0.90000002, 0.85305321, 0.85305321, 0.80271676], abs=1e-8)


def test_the_counter_is_zero_before_each_update():
    weight = double(1.0)
    optimizer = MultistepAdam([weight], n=3)
    before = []
    for _ in range(6):
        before.append(optimizer.counter)
        call(optimizer, weight, 1)
    assert before == [1, 2, 0, 1, 2, 0]


def test_epsilon_comes_before_the_bias_correction():
    weight, settings = (
        double([1, 1]),
        {"lr": 2.5e-4, "betas": (0.9, 0.999), "eps": 1e-9, "weight_decay": 0.01},
    )
    tensorflow_adam_update(weight, double([0.1, 1e-8]), {}, **settings)
    assert weight.tolist() == pytest.approx([0.999747500, 0.999937437], abs=1e-9)
    other = double([1, 1])
    assert call(MultistepAdam([other], **settings), other, [0.1, 1e-8]) == weight.tolist()


@pytest.mark.parametrize("saved_after", range(7))
def test_exact_across_a_save_at_any_call(saved_after):
    grads = torch.randn(9, 5, generator=torch.Generator().manual_seed(0))
    weight = torch.ones(5)
    optimizer = MultistepAdam([weight], lr=0.1, n=3)
    for grad in grads[:saved_after]:
        call(optimizer, weight, grad)
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)
    saved.seek(0)
    twin = weight.clone()
    resumed = MultistepAdam([twin])
    resumed.load_state_dict(torch.load(saved, weights_only=True))
    for grad in grads[saved_after:]:
        assert call(resumed, twin, grad) == call(optimizer, weight, grad)


def test_an_ordinary_loop_equals_one_with_larger_batches():
    inputs = torch.randn(16, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def train(n):
        weight = double([1, -2, 3]).requires_grad_()
        optimizer = MultistepAdam([weight], lr=0.1, n=n)
        for batch in inputs.split(8 // n):
            optimizer.zero_grad(set_to_none=False)  # must not clear what was accumulated
            optimizer.step(lambda batch=batch: (batch @ weight).square().mean().backward())
        return weight

    torch.testing.assert_close(train(4), train(1), rtol=1e-12, atol=0)


def test_missing_gradients_count_as_zero_unless_the_whole_cycle_has_none():
    weight = double(1.0)
    optimizer = MultistepAdam([weight], lr=0.1, n=2)
    seen = [call(optimizer, weight, grad) for grad in (4, None, None, None)]
    assert seen == pytest.approx([1, 0.90000002, 0.90000002, 0.90000002], abs=1e-8)


def test_sparse_gradients_are_made_dense():
    weight = torch.ones(2)
    optimizer = MultistepAdam([weight], lr=0.1, n=2)
    seen = [call(optimizer, weight, torch.tensor([0.0, 1.0]).to_sparse()) for _ in range(2)]
    assert seen[-1] == pytest.approx([1, 0.9])


def test_a_group_added_later_joins_the_cycle():
    first, second = double(1.0), double(1.0)
    optimizer = MultistepAdam([first], lr=0.1, n=2)
    call(optimizer, first, 1)
    optimizer.add_param_group({"params": [second]})
    assert call(optimizer, second, 1) == pytest.approx(0.9)
    with pytest.raises(ValueError, match="share one n"):
        optimizer.add_param_group({"params": [double(1.0)], "n": 3})


@pytest.mark.parametrize("wrong", [{"n": 0}, {"n": -1}, {"n": 1.5}, {"lr": -1}, {"betas": (1, 0.9)}])
def test_refuses_wrong_settings(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} "):
        MultistepAdam([torch.ones(1)], **wrong)
