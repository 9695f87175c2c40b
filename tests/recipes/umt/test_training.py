"""Whole runs of a tiny model, in this process."""

import pytest
import torch
from recipes.umt.toy import prepared
from train.training import ending, untimed, weights_of

from runyard.base.errors import UserError
from runyard.recipes.umt.scores import Translated, score
from runyard.recipes.umt.settings import Decoding
from runyard.recipes.umt.translating import padded, translate
from runyard.train.device.hardware import Hardware
from runyard.train.engine.trainer import Trainer, initial_model
from runyard.train.setup import changed_data

ONE_UPDATE = {"data.train": None, "data.back": {"en-fr": {"source": "pairs.en", "target": "pairs.fr"}}}
EVERYTHING = {
    "data.langs": "de,en,fr",
    "data.parallel": {"en-fr": {"train": "pairs.XX"}},
    "data.back": {"de-en": {"source": "pairs.de", "target": "pairs.en"}},
    "objectives.denoise": {"directions": "de,fr", "weight": "0:1,2:0"},
    "objectives.pivot.directions": "en-de-en,en-fr-fr,fr-de-en",
    "objectives.pivot.autoencoding_weight": 0.5,
    "model.private_encoder_layers": 1,
}


def new_trainer(changes=None):
    return Trainer(prepared(changes), Hardware("cpu", "fp32", 1))


def moved(changes, rate=0.01):
    """How each weight changes in the first step."""
    trainer = new_trainer(changes)
    before = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    trainer.step(0, rate)
    return {name: weight.detach() - before[name] for name, weight in trainer.model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"train.precision": "bf16", "optim.name": "muon", "objectives.pivot.word_by_word_steps": 2},
        {"objectives.pivot.temperature": 1.0, "train.micro_batch_size": 4, "data.max_mono": 10},
        {"optim.encoder": "adam_inverse_sqrt,warmup_updates=5", "optim.decoder": "adagrad", **EVERYTHING},
    ],
)
def test_resuming_is_exact_with_back_translation(new_run, changes):
    changes = {"model.dropout": 0.2, "train.eval_every": 3, **changes}
    unbroken, broken = new_run(changes).train(), new_run(changes)
    for step in (1, 3):
        assert not broken.train(stop_at=step).finished
    assert broken.train().finished
    assert ending(broken.run) == ending(unbroken.run)
    assert (
        "train/en-fr-en/loss" in untimed(broken.run)[-1] or "train/en-de-en/loss" in untimed(broken.run)[-1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [None, 1.0])
def test_the_micro_batch_changes_nothing(new_run, temperature):
    changes = {"optim.name": "sgd", "train.steps": 2, "objectives.pivot.temperature": temperature}
    whole, parts = (new_run({**changes, "train.micro_batch_size": size}).train().run for size in (6, 4))
    torch.testing.assert_close(weights_of(parts), weights_of(whole))
    assert untimed(parts)[-1] == pytest.approx(untimed(whole)[-1], rel=1e-5)


def test_each_objective_is_one_update_in_the_originals_order(corpus):
    trainer = new_trainer(EVERYTHING)
    weights = [
        [(each.name, each.weights["loss"]) for each in trainer.recipe.objectives(step)] for step in (1, 2)
    ]
    supervised = [("en-fr", 1), ("fr-en", 1), ("back-de-en", 1)]
    pivots = [("en-de-en", 1), ("en-fr-fr", 0.5), ("fr-de-en", 1)]
    assert weights == [[*supervised, ("de-de", 0.5), ("fr-fr", 0.5), *pivots], [*supervised, *pivots]]
    trainer.step(0, 0.01)
    assert int(trainer.optimizer.state[trainer.model.output(0).bias]["step"]) == 8


@pytest.mark.parametrize(
    ("objective", "files"),
    [
        ("en-de-en", ("train.en", "train.en")),
        ("en-fr-fr", ("pairs.en", "pairs.fr")),
        ("fr-de-en", ("pairs.fr", "pairs.en")),
    ],
)
def test_a_pivot_trains_on_the_current_weights_translation_of_clean_text(corpus, objective, files):
    trainer, route = new_trainer(EVERYTHING), objective.split("-")
    recipe, model = trainer.recipe, trainer.model
    draw, found = recipe.draw(objective, 0), []
    sources, targets = (
        [
            recipe.vocabulary.encode((corpus / name).read_text().splitlines()[line], name[-2:])
            for line in draw.ids
        ]
        for name in files
    )
    for _ in range(2):
        inputs, (middle, last) = recipe.batch(draw, model).inputs, recipe.language_ids(*route[1:])
        expected = translate(model, sources, recipe.language_ids(*route[:2]), Decoding())
        assert inputs["source"].tolist() == padded(expected, middle).tolist()
        assert (inputs["target"].tolist(), inputs["languages"]) == (
            padded(targets, last).tolist(),
            (middle, last),
        )
        found.append(expected)
        for weight in model.parameters():
            weight.data.normal_(std=0.3)
    assert found[0] != found[1]


@pytest.mark.parametrize(("held", "trained"), [("encoder", "decoder"), ("decoder", "encoder")])
def test_back_translation_can_leave_one_half_alone(corpus, held, trained):
    changes = moved({"objectives.denoise.weight": 0, f"objectives.pivot.update_{held}": False})
    halves = {
        name.split(".")[0].replace("outputs", "decoder") for name, change in changes.items() if change.any()
    }
    assert halves == {trained}


def test_recomputing_activations_changes_nothing(corpus):
    changes = {
        "objectives.pivot.update_decoder": False,
        "model.private_encoder_layers": 1,
        "optim.name": "sgd",
    }
    torch.testing.assert_close(moved({**changes, "train.activation_checkpointing": True}), moved(changes))


def test_tables_have_a_rate_of_their_own(corpus):
    changes = moved(
        {**ONE_UPDATE, "embeddings.lr_multiple": 0.25}
    )  # Adam's first step is as long as its rate
    slow = {
        name
        for name, change in changes.items()
        if float(change.abs().max()) == pytest.approx(0.0025, rel=0.01)
    }
    assert slow == {"encoder.tables.0.weight", "decoder.tables.0.weight", "outputs.0.table.weight"}


def test_frozen_tables_stay(corpus):
    changes = moved({"embeddings.freeze_decoder": True, "model.tie_output": True})
    assert not changes["decoder.tables.0.weight"].any()
    assert changes["encoder.tables.0.weight"].any()


def test_each_half_has_its_own_clipping_and_rate(corpus):
    changes = moved({**ONE_UPDATE, "optim": {"name": "sgd", "clip": 0.01, "decoder_lr_multiple": 3}}, rate=1)
    norms = [
        float(
            torch.cat([change.flatten() for name, change in changes.items() if name.startswith(half)]).norm()
        )
        for half in ("encoder", ("decoder", "outputs"))
    ]
    assert norms == pytest.approx([0.01, 0.03], rel=1e-3)


@pytest.mark.parametrize(
    ("text", "kind", "options"),
    [
        ("adadelta,rho=0.8", torch.optim.Adadelta, {"rho": 0.8}),
        ("adagrad,lr_decay=0.1", torch.optim.Adagrad, {"lr_decay": 0.1}),
        ("adam,weight_decay=0.1", torch.optim.Adam, {"betas": (0.5, 0.999), "weight_decay": 0.1}),
        ("adamax", torch.optim.Adamax, {}),
        ("asgd", torch.optim.ASGD, {}),
        ("rmsprop,alpha=0.9", torch.optim.RMSprop, {"alpha": 0.9}),
        ("rprop", torch.optim.Rprop, {}),
        ("sgd,momentum=0.9", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_optimizer_strings_are_pytorchs_optimizers(corpus, text, kind, options):
    trainer = new_trainer({"optim.decoder": text, "embeddings.method": "random"})
    ours = trainer.model.output(0).bias
    theirs = ours.detach().clone()
    reference = kind([theirs], lr=0.02, **options)
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.02
    for _ in range(3):
        theirs.grad = torch.randn_like(theirs)
        ours.grad = theirs.grad.clone()
        trainer.optimizer.step()
        reference.step()
    torch.testing.assert_close(ours.detach(), theirs)


@pytest.mark.slow
def test_patience_ends_a_run_across_a_resume_and_the_test_set_follows(new_run):
    worsening = {"optim.name": "sgd", "optim.lr": 30, "train.metric": "ppl_en_fr", "train.patience": 1}
    changes = {**worsening, "train.steps": 50, "train.eval_every": 1, "data.test": "test.XX"}
    unbroken = new_run(changes).train()
    rows = untimed(unbroken.run)
    values = [row["valid/ppl_en_fr"] for row in rows]
    assert len(values) - values.index(min(values)) == 3
    assert "test/bleu_en_fr" in rows[-1]
    assert ending(new_run(changes).train(stop_at=len(rows) - 1).train().run) == ending(unbroken.run)


def test_starting_weights_bring_their_vocabulary_and_must_fit(new_run):
    first = new_run({"train.steps": 1}).train().run
    start = {"train.init_from": first.folder, "data.train": "pairs.XX"}
    again = new_run({**start, "train.steps": 0}).train().run
    assert untimed(again)[0]["valid/loss"] == untimed(first)[0]["valid/loss"]
    with pytest.raises(UserError, match=r"the settings have model\.heads=4, but .* has model\.heads=2"):
        new_run({**start, "model.heads": 4}).train()


def test_scores_of_a_perfect_translator_and_of_one_that_copies(corpus, capsys):
    recipe = prepared({"decode.round_trips": True, "data.train": "valid.XX"})
    direct, round_trip = (
        recipe.evaluation_sets["valid"][route] for route in (("en", "fr"), ("en", "fr", "en"))
    )
    english, french = direct.sources(range(6)), direct.targets(range(6))
    perfect = score([Translated(("en", "fr"), direct, french, french, 20.0, 10)], recipe.vocabulary)
    assert perfect == pytest.approx(
        {
            "loss": 2,
            "bleu": 100,
            "bleu_en_fr": 100,
            "sacrebleu_en_fr": 100,
            "ppl_en_fr": 7.389056,
            "copying_en_fr": 0,
        }
    )
    assert "nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:" in capsys.readouterr().err
    assert recipe.warnings("valid", perfect, 0) == []
    for route, data in ((("en", "fr"), direct), (("en", "fr", "en"), round_trip)):
        copied = score([Translated(route, data, english, english, 20.0, 10)], recipe.vocabulary)
        assert copied["_".join(("bleu", *route))] == (100 if len(route) == 3 else 0)
        assert "from en to fr the model mostly copies its input" in recipe.warnings("valid", copied, 0)[0]


def test_the_output_bias_can_start_at_word_frequencies(corpus):
    recipe = prepared({"model.frequency_bias": True})
    bias = initial_model(recipe).output(0).bias.detach()
    the, stop = bias[recipe.vocabulary.encode("the .", "en")].exp().tolist()
    assert the == pytest.approx(stop)  # English has two in a sentence, and both languages have one stop
    assert bias[recipe.vocabulary.encode("fish", "en")].exp() < the / 5


def test_a_resume_notices_changed_text_in_any_language(corpus):
    before = prepared().prepare()
    (corpus / "train.fr").write_text("other words\n")
    assert changed_data(before, prepared().prepare()) == ["data.train"]
