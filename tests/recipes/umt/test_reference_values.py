"""The values that the original's rules give."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recipes.umt.toy import save_as_original

from runyard.data.token_cache import Corpus
from runyard.recipes.umt.datasets import Batches
from runyard.recipes.umt.directions import epoch_steps
from runyard.recipes.umt.model import Translator, sinusoids
from runyard.recipes.umt.noise import add_noise
from runyard.recipes.umt.optimizer_strings import parse_optimizer
from runyard.recipes.umt.optimizers import InverseSqrtAdam
from runyard.recipes.umt.schedules import is_zero, weight_at
from runyard.recipes.umt.scores import tokenized_bleu
from runyard.recipes.umt.settings import Denoising, TranslationTraining, TranslatorShape
from runyard.recipes.umt.texts import BLANK, SPECIAL_TOKENS, read_corpus
from runyard.recipes.umt.translating import length_limit, padded
from runyard.train.patience import patience_is_spent

TOKENS = [*SPECIAL_TOKENS, "the", "un@@", "happy", "cat", "sat"]
CONTINUING = np.array([token.endswith("@@") for token in TOKENS])


class Draws:
    def __init__(self, *values):
        self.values = np.array(values)

    def uniform(self, low, high, size):
        assert (low, high, size) == (0, 3, len(self.values))
        return self.values

    def random(self, size):
        assert size == len(self.values)
        return self.values


def noised(draws, **noise):
    noise = Denoising(**{"shuffle": 0, "dropout": 0, "blank": 0, **noise})
    return " ".join(TOKENS[number] for number in add_noise(range(14, 19), CONTINUING, noise, draws))


def test_weight_schedule():
    found = [
        weight_at("0:1,100000:0.1,300000:0", step) for step in (0, 1, 50000, 100000, 200000, 300000, 10**7)
    ]
    assert found == pytest.approx([1, 0.999991, 0.55, 0.1, 0.05, 0, 0], abs=1e-12)


def test_schedules_that_the_original_fails_on():
    assert [weight_at("10:2,20:4", step) for step in (0, 10, 15)] == [2, 2, 3]
    assert weight_at("0:1", 7) == 1
    assert is_zero("0.0")


def test_adam_inverse_sqrt_takes_the_rate_of_its_update():
    options = parse_optimizer("adam_inverse_sqrt,lr=1e-4").options
    assert (options["beta1"], options["beta2"], parse_optimizer("adam").options["beta1"]) == (0.9, 0.98, 0.5)
    for updates, rate in {0: 1e-7, 1: 1.24975e-7, 2000: 5.005e-5, 4000: 1e-4, 16000: 5e-5}.items():
        weight = torch.zeros(1)
        optimizer = InverseSqrtAdam([{"params": [weight], "lr": options["lr"], "weight_decay": 0}], options)
        optimizer.state[weight]["updates"], weight.grad = updates, torch.ones(1)
        optimizer.step()  # Adam's first step is as long as its rate
        assert float(-weight) == pytest.approx(rate, rel=1e-5)
        assert optimizer.state[weight]["updates"] == updates + 1


def test_epochs_and_batches():
    assert epoch_steps(500_000, 32, 4) == 3907
    lengths = np.random.default_rng(0).integers(1, 30, 70)
    batches = Batches(lengths, 32, seed=1, group_by_length=True)
    first, second = ([batches.ids(step) for step in steps] for steps in (range(3), range(3, 6)))
    assert sorted(map(len, first)) == [23, 23, 24]
    assert sorted(index for ids in first for index in ids) == list(range(70))
    in_order = [
        length for ids in sorted(first, key=lambda ids: lengths[ids].mean()) for length in lengths[ids]
    ]
    assert in_order == sorted(lengths)
    assert first != second
    assert batches.ids(1) == first[1]


@pytest.mark.parametrize(
    ("languages", "layers", "private", "total"),
    [(2, 4, 1, 36_782_080), (3, 4, 1, 44_138_496), (2, 1, 0, 7_356_416)],
)
def test_parameter_counts(languages, layers, private, total):
    shape = TranslatorShape(layers=layers, private_encoder_layers=private, private_decoder_layers=private)
    with torch.device("meta"):
        model = Translator(shape, [1000] * languages)
    sizes = [
        sum(weight.numel() for weight in part.parameters())
        for part in (model.encoder.layers[0][0], model.decoder.layers[0][0], model)
    ]
    assert sizes == [3_152_384, 4_204_032, total + 1537 * 1000]


def test_start_tokens():
    assert [padded([[14, 15], [16]], language).tolist() for language in (0, 2)] == [
        [[5, 14, 15, 1], [5, 16, 1, 2]],
        [[7, 14, 15, 1], [7, 16, 1, 2]],
    ]


def test_binarized_sentences(tmp_path):
    content = {"sentences": torch.tensor([14, 15, -1, 16, -1]), "positions": torch.tensor([[0, 2], [3, 4]])}
    save_as_original(tmp_path / "a.pth", TOKENS, **content)
    text = read_corpus(Corpus.find("key", ["a.pth"]), "en", already_split=True)
    assert (len(text.sentences), text.sentences[0], text.sentences[1], text.words) == (
        2,
        [14, 15],
        [16],
        TOKENS,
    )


def test_noise_acts_on_whole_words():
    assert noised(Draws(2.5, 0.2, 1.9, 0.1), shuffle=3) == "un@@ happy the sat cat"
    assert noised(Draws(0.9, 0.1, 0.9, 0.9), blank=0.2) == "the <special0> <special0> cat sat"
    assert noised(Draws(0.9, 0.1, 0.9, 0.9), dropout=0.2) == "the cat sat"
    assert {len(noised(np.random.default_rng(seed), dropout=0.9999).split()) for seed in range(20)} == {1}


@given(st.integers(1, 30), st.integers(0, 2**32))
def test_a_shuffle_of_3_moves_a_word_two_places_at_most(length, seed):
    noise = Denoising(shuffle=3, dropout=0, blank=0)
    moved = add_noise(range(length), np.zeros(length, bool), noise, np.random.default_rng(seed))
    assert sorted(moved) == list(range(length))
    assert max(abs(place - word) for place, word in enumerate(moved)) <= 2


def test_noise_has_its_rates():
    noise = Denoising(shuffle=0, dropout=0.1, blank=0.2)
    kept = add_noise([14] * 20_000, CONTINUING, noise, np.random.default_rng(0))
    assert (len(kept) / 20_000, kept.count(BLANK) / len(kept)) == pytest.approx((0.9, 0.2), abs=0.01)


def test_sinusoid_of_the_first_token():
    first = sinusoids(1, 4, torch.device("cpu"), torch.float32)[0]
    assert first.tolist() == pytest.approx([0.141120, 0.000300, -0.989992, 1.0], abs=1e-6)


@pytest.mark.parametrize(("smoothing", "loss"), [(0, 0.440190), (0.1, 0.590190)])
def test_label_smoothing_in_training_only(smoothing, loss):
    model = Translator(TranslatorShape(layers=1, width=4, heads=1, label_smoothing=smoothing), [4, 4])
    with torch.no_grad():
        model.output(0).table.weight.zero_()
        model.output(0).bias.copy_(torch.tensor([2.0, 1, 0, -1]))
        inputs = (torch.tensor([[0, 1]]), torch.tensor([[3, 0]]), (0, 0))
        assert float(model(*inputs)["loss"]) == pytest.approx(loss, abs=1e-6)
        assert float(model.eval()(*inputs)["loss"]) == pytest.approx(0.440190, abs=1e-6)


def test_generation_limit():
    assert length_limit(20) == 40


def test_bleu():
    reference, first, second = (
        text.split() for text in ("the cat sat on a mat", "the cat sat on the mat", "the cat sat on")
    )
    assert tokenized_bleu([first], [reference]) == 53.73
    assert tokenized_bleu([second], [reference]) == 60.65
    assert tokenized_bleu([first, second], [reference] * 2) == 56.39
    assert tokenized_bleu(["the cat on the mat".split()], [first]) == 0
    assert tokenized_bleu(["The Cat sat on".split()], [second]) == 0


def test_stopping_criterion():
    scores = [5, 4, 5, 4, 4]
    train = TranslationTraining(patience=2)
    spent = [patience_is_spent(train, scores[:count], higher_is_better=True) for count in range(1, 6)]
    assert spent == [False] * 4 + [True]
    assert not patience_is_spent(train, [5, 4, 4, 6, 4, 4], higher_is_better=True)
