"""The sentence VAE beside `transformers`, on random and on published weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from recipes.optimus.tiny_vae import prepared, sentences, tiny_config

from runyard.base.errors import UserError
from runyard.data import tokenizers
from runyard.nn.decoding import generate
from runyard.recipes.optimus import metrics
from runyard.recipes.optimus.model import Decoder, on_device
from runyard.recipes.optimus.sentences import pad
from runyard.train.batches import Draw
from runyard.train.engine.trainer import initial_model

PUBLISHED = {"model": {"encoder": "bert-base-cased", "decoder": "gpt2"}}
LINES = ["people attending an outdoor concert .", "Hi!", "A naïve <unk> rides [SEP] home, <EOS> slowly."]


def scrambled(model):
    """Biases and gains too, or a swap among them would go unseen."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    return model.eval()


@pytest.fixture
def folders(tmp_path):
    """A random BERT with a vocab.txt and a random GPT-2, of different sizes, as `transformers` saves them."""
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(set(sentences().split()))]
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
    bert = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=len(words), **sizes))
    scrambled(bert).save_pretrained(tmp_path / "bert")
    (tmp_path / "bert/vocab.txt").write_text("\n".join(words))
    pieces = tokenizers.BytePairs.fit([sentences()], 280)
    config = transformers.GPT2Config(vocab_size=pieces.size, n_positions=40, n_embd=16, n_layer=3, n_head=2)
    gpt2 = scrambled(transformers.GPT2LMHeadModel(config))
    gpt2.save_pretrained(tmp_path / "gpt2")
    pieces.save(tmp_path / "gpt2")
    named = {"model.encoder": str(tmp_path / "bert"), "model.decoder": str(tmp_path / "gpt2")}
    return bert.bert, gpt2, {**named, "model.layers": None, "model.width": None, "model.heads": None}


def reference_loss(ours, bert, gpt2, words, pieces, noise, beta):
    """One sentence's, with no padding, from `transformers`' models and the latent's matrices."""
    settings, decoder = ours.settings, ours.decoder
    mean, log_variance = ours.encoder.posterior(bert(words[None]).pooler_output)[0].chunk(2)
    log_variance = log_variance * (not settings.deterministic_connect)
    latent = mean + (log_variance / 2).exp() * noise
    past, embedded = transformers.DynamicCache(), gpt2.transformer.wte(pieces[None, :-1])
    if settings.latent_as_memory:
        for layer, slot in enumerate(decoder.memory(latent).view(3, 1, 2, 1, 8)):
            past.update(slot, slot, layer)
    if settings.latent_as_embedding:
        embedded = embedded + decoder.embedding(latent)
    logits = gpt2(inputs_embeds=embedded, cache=past).logits[0]
    nll = F.cross_entropy(logits, pieces[1:], reduction="sum")
    kl = (mean**2 + log_variance.exp() - log_variance - 1) / 2
    charged = kl if settings.deterministic_connect else kl[kl > settings.dim_target_kl]
    return nll / (len(pieces) if settings.length_weighted_loss else 1) + beta * charged.sum()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.latent_as_memory": False},
        {"model.latent_as_embedding": False},
        {"model.length_weighted_loss": True},
        {"model.deterministic_connect": True},
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_match_a_loop_over_transformers(tmp_path, folders, changes):
    bert, gpt2, settings = folders
    recipe = prepared(
        tiny_config(tmp_path, settings | changes | {"model.beta": 0.7, "model.dim_target_kl": 0.1})
    )
    model = initial_model(recipe).eval()
    matrices = [model.encoder.posterior, model.decoder.memory, model.decoder.embedding]
    matrices = [scrambled(layer).weight for layer in matrices if layer is not None]
    table = model.decoder.gpt.embed.tokens.weight
    gpt2.resize_token_embeddings(len(table), mean_resizing=False).weight.data[-3:] = table.data[-3:]
    batch = recipe.batch(Draw("train", range(20), range(20), seed=0, step=11), model)
    given = {name: torch.as_tensor(value) for name, value in batch.inputs.items()}
    assert batch.inputs["beta"] == 0.7
    expected = sum(
        reference_loss(
            model,
            bert,
            gpt2,
            given["encoder_tokens"][row, given["encoder_present"][row]],
            given["decoder_tokens"][row, given["decoder_present"][row]],
            given["noise"][row],
            0.7,
        )
        for row in range(20)
    )
    found = batch.run(model)["loss"]
    torch.testing.assert_close(found, expected)
    own = torch.autograd.grad(found, [*matrices, table, model.encoder.bert.embed.tokens.weight])
    tables = [gpt2.transformer.wte.weight, bert.embeddings.word_embeddings.weight]
    torch.testing.assert_close(own, torch.autograd.grad(expected, [*matrices, *tables]), rtol=1e-3, atol=1e-3)


def test_a_size_that_the_named_weights_lack_is_refused(tmp_path, folders):
    settings = folders[2] | {"model.layers": 3}
    with pytest.raises(UserError, match=r"have model\.layers=3, but .* with model\.encoder=null"):
        prepared(tiny_config(tmp_path, settings))
    stacks = prepared(tiny_config(tmp_path, settings | {"model.encoder": None})).stacks
    assert (stacks.encoder_source, stacks.encoder.layers) == (None, 3)
    assert stacks.decoder_source is not None


def test_models_of_the_wrong_kind_are_refused(tmp_path, folders):
    settings = folders[2]
    for changes, message in [
        ({"model.encoder": settings["model.decoder"]}, "model_type='gpt2'; only 'bert'"),
        ({"model.decoder": settings["model.encoder"]}, "model_type='bert'; only 'gpt2'"),
        ({"model.decoder": str(tmp_path)}, "has no config.json"),
        ({"train.init_from": settings["model.decoder"]}, "name them in model.encoder and model.decoder"),
    ]:
        with pytest.raises(UserError, match=message):
            prepared(tiny_config(tmp_path, settings | changes))


@pytest.mark.slow
@torch.no_grad()
def test_the_published_weights_and_tokenizers(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    recipe = prepared({**PUBLISHED, "data": {"train": str(tmp_path / "lines.txt"), "valid_fraction": 0}})
    model, stored = initial_model(recipe).eval(), recipe.sentences["train"]
    assert stored.encoder.padded([0])[0].tolist() == [[101, 1234, 6546, 1126, 7814, 3838, 119, 102]]
    assert stored.decoder.padded([0])[0].tolist() == [[50258, 661, 11969, 281, 15162, 10010, 764, 50259]]
    assert recipe.stacks.decoder_vocabulary.never_generated() == [50256, 50257, 50258]
    parts = [
        model.encoder,
        model.decoder,
        model.encoder.posterior,
        model.decoder.memory,
        model.decoder.embedding,
    ]
    sizes = [sum(weight.numel() for weight in part.parameters()) for part in parts]
    assert sizes == [108_359_424, 124_761_600, 49_152, 294_912, 24_576]

    tokens, present = on_device(stored.encoder.padded(range(3)), model)
    assert (tokens == 102).sum(1).tolist() == [1, 1, 1]
    theirs = transformers.BertModel.from_pretrained(recipe.stacks.encoder_source.weight_files()[0].parent)
    expected, bert = theirs(tokens, attention_mask=present), model.encoder.bert
    close = {"rtol": 1e-5, "atol": 1e-4}
    torch.testing.assert_close(bert(tokens, present), expected.pooler_output, **close)
    torch.testing.assert_close(
        bert.hidden(tokens, present)[present], expected.last_hidden_state[present], **close
    )

    with torch.device("meta"):
        without_latent = Decoder(recipe.stacks.decoder, 32, memory=False, embedding=False)
    without_latent.gpt = model.decoder.gpt
    tokens = torch.as_tensor(stored.decoder.padded([2])[0][:, 1:-1])
    theirs = transformers.GPT2LMHeadModel.from_pretrained(
        recipe.stacks.decoder_source.weight_files()[0].parent
    )
    logits = without_latent.gpt.head.logits(without_latent.hidden(tokens, torch.ones(1, 32)))
    torch.testing.assert_close(logits[..., :50257], theirs(tokens).logits, **close)
    assert logits.softmax(-1)[..., 50257:].max() < 1e-3  # the added tokens do not drown the learned ones


@pytest.mark.parametrize("changes", [{}, {"model.latent_as_memory": False}], ids=str)
@torch.no_grad()
def test_cached_decoding_scores_what_training_scores(tmp_path, changes):
    decoder = scrambled(initial_model(prepared(tiny_config(tmp_path, changes)))).decoder
    tokens, latents, cache = torch.randint(200, (3, 9)), torch.randn(3, 4), decoder.new_cache(8)
    logits = torch.stack([decoder.next_logits(tokens[:, [place]], cache, latents) for place in range(8)], -1)
    expected = decoder.sentence_losses(tokens, torch.ones(3, 9, dtype=torch.bool), latents)
    torch.testing.assert_close(F.cross_entropy(logits, tokens[:, 1:], reduction="none").sum(1), expected)
    options = {"condition": latents, "end": 7, "limits": torch.tensor([3, 12, 6]), "temperature": 0}
    cached, uncached = (generate(decoder, tokens[:, :1], 12, cached=on, **options) for on in (True, False))
    assert cached.tolist() == uncached.tolist()


@pytest.mark.parametrize("draws", [1, 7])
@torch.no_grad()
def test_a_decoder_that_ignores_a_posterior_equal_to_the_prior(tmp_path, draws):
    recipe = prepared(tiny_config(tmp_path))
    model = scrambled(initial_model(recipe))
    for layer in (model.encoder.posterior, model.decoder.memory, model.decoder.embedding):
        layer.weight.zero_()
    row = metrics.measure(model, recipe.sentences["train"], Draw("valid", range(9), range(9), 0), draws)
    np.testing.assert_allclose(row["nll_marginal"], row["nll"], rtol=1e-6)
    found = metrics.summarize([row])
    assert (found["kl"], found["au"]) == (0, 0)
    assert found["nll_own_code"] == pytest.approx(found["nll_other_code"])


@torch.no_grad()
def test_the_importance_weighted_estimate_approaches_the_integral_over_the_latent(tmp_path):
    recipe = prepared(tiny_config(tmp_path, {"model.latent_size": 1}))
    model, stored = scrambled(initial_model(recipe)), recipe.sentences["train"]
    fixed = (torch.tensor([[0.5]]), torch.tensor([[1.0]]))
    model.encoder.forward = lambda tokens, present: fixed
    grid = torch.linspace(-7, 7, 401)[:, None]
    rows = pad([stored.decoder.padded([0])[0][0]] * len(grid))
    joint = torch.distributions.Normal(0, 1).log_prob(grid[:, 0]) - model.decoder.sentence_losses(
        *on_device(rows, model), grid
    )
    exact = -float(joint.logsumexp(0) + np.log(14 / 400))
    row = metrics.measure(model, stored, Draw("valid", [0], [0], 0), 4000)
    assert row["nll_marginal"][0] == pytest.approx(exact, abs=0.06)
    assert row["nll"][0] + row["kl"][0] > exact + 0.3


@torch.no_grad()
def test_no_metric_depends_on_the_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_TOKENS_AT_A_TIME", 400)
    recipe = prepared(tiny_config(tmp_path, {"data.valid_fraction": 0.5}))
    model, everything = scrambled(initial_model(recipe)), Draw("valid", range(20), range(20), 0)
    whole, *others = (
        recipe.summarize([row for draw in everything.parts(size) for row in recipe.evaluate(draw, model)])
        for size in (20, 7, 1)
    )
    assert whole["au"] > 0
    assert others == [pytest.approx(whole, rel=1e-5, abs=1e-5)] * 2
