"""The model's size, its arithmetic against a plain version of the paper's, and BERT's own weights."""

import collections

import pytest
import torch
import torch.nn.functional as F
from recipes.vilbert.toy import prepared

from runyard.base.errors import UserError
from runyard.recipes.vilbert.config import VilbertModel
from runyard.recipes.vilbert.model import Vilbert
from runyard.recipes.vilbert.streams import BERT_BASE, sizes_of

TEXT_GROUP = {"patterns": [r"^embeddings\.*", r"^encoder\.layers1\..*", r"^t_pooler\."], "lr_multiple": 0.1}


def tensors(recipe, texts, counts):
    """Inputs with so many random regions for each question."""
    generator = torch.Generator().manual_seed(0)
    pictures = [
        torch.rand(count, 4 + recipe.design.feature_width, generator=generator).half().numpy() * 99
        for count in counts
    ]
    return {name: torch.tensor(array) for name, array in recipe._inputs(texts, pictures).items()}


def test_parameter_counts_are_the_originals(tmp_path):
    settings = VilbertModel()
    sizes = sizes_of(settings, BERT_BASE)
    assert (sizes.text_coattention, sizes.image_coattention) == ([6, 7, 8, 9, 10, 11], [0, 1, 2, 3, 4, 5])
    assert (sizes.text_heads, sizes.image_heads, sizes.coattention_heads) == (12, 8, 8)
    with torch.device("meta"):
        model = Vilbert(BERT_BASE, sizes, settings, feature_width=1024, patch_size=None, answers=3000)
    parts = {
        "encoder.layers1.0": 7_087_872,
        "encoder.layers2.0": 6_301_696,
        "encoder.c_layer.0": 14_176_768,
        "embeddings": 23_837_184,
        "image_embeddings": 1_056_768,
        "t_pooler": 787_456,
        "v_pooler": 1_049_600,
        "": 234_656_256 + 1025 * 3000,
    }
    assert {
        name: sum(each.numel() for each in model.get_submodule(name).parameters()) for name in parts
    } == parts
    recipe, by_rate = prepared(tmp_path, {"optim.groups": [TEXT_GROUP]}), collections.Counter()
    for name, parameter in model.named_parameters():
        by_rate[recipe.lr_multiple(name)] += parameter.numel()
    assert by_rate[0.1] == 109_679_104


def attention(queries, keys, values, heads):
    queries, keys, values = (
        part.unflatten(-1, (heads, -1)).transpose(0, 1) for part in (queries, keys, values)
    )
    return ((queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(-1) @ values).transpose(0, 1).flatten(1)


def finish(block, x, mixed):
    x = block.attention_norm(x + block.attention.out(mixed))
    return block.mlp_norm(x + block.mlp.down(F.gelu(block.mlp.up(x))))


def plain_logits(model, tokens, regions):
    """One question, unpadded, in the order T0, C0, T1, V0, V1, C1, T2, V2."""

    def layer(block, x):
        return finish(block, x, attention(*block.attention.qkv(x).chunk(3, -1), 2))

    def listen(half, x, other):
        return finish(
            half, x, attention(half.attention.query(x), *half.attention.key_value(other).chunk(2, -1), 3)
        )

    def meet(both, text, image):
        return listen(both.text, text, image), listen(both.image, image, text)

    embed, (texts, images, meetings) = model.image_embeddings, model.encoder.children()
    features = embed.stem(regions[None, :, 4:].float())[0]
    features = torch.cat([features.mean(0, keepdim=True), features])
    boxes = torch.cat([torch.tensor([[0.0, 0, 1, 1]]), regions[:, :4]])
    image = embed.norm(embed.features(features) + embed.boxes(boxes))
    text = layer(texts[0], model.embeddings(tokens, torch.arange(len(tokens))))
    text, image = meet(meetings[0], text, image)
    text, image = meet(meetings[1], layer(texts[1], text), layer(images[1], layer(images[0], image)))
    return model.t_pooler(layer(texts[2], text)[0]).relu(), model.v_pooler(layer(images[2], image)[0]).relu()


@pytest.mark.parametrize(("fusion", "fuse"), [("mul", torch.mul), ("sum", torch.add)])
def test_a_padded_batch_gives_what_the_plain_model_gives_each_question(tmp_path, fusion, fuse):
    sizes = {
        "layers": 3,
        "image_width": 20,
        "coattention_width": 12,
        "coattention_heads": 3,
        "fusion": fusion,
    }
    places = {"text_coattention": [1, 2], "image_coattention": [0, 2]}
    recipe = prepared(tmp_path, {f"model.{key}": value for key, value in {**sizes, **places}.items()})
    model = recipe.build_model().eval()
    inputs = tensors(recipe, ["Is it?", "What colour is this picture, is it red?", "red"], [7, 1, 20])
    for at, found in enumerate(model.logits(**inputs)):
        own = inputs["tokens"][at][inputs["has_token"][at]], inputs["regions"][at][inputs["has_region"][at]]
        torch.testing.assert_close(
            found, model.classifier(fuse(*plain_logits(model, *own))), atol=1e-5, rtol=1e-5
        )


def test_every_layer_trains_and_starts_unlike_the_others_unless_it_is_frozen(tmp_path):
    def untrained(changes):
        recipe = prepared(tmp_path, changes)
        recipe.batch(recipe.draw("train", 0), model := recipe.build_model()).run(model)["loss"].backward()
        first, second = model.encoder.layers2
        assert not torch.equal(first.mlp.up.weight, second.mlp.up.weight)
        idle = [
            name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()
        ]
        return {".".join(name.split(".")[: 3 if name.startswith("encoder") else 1]) for name in idle}

    assert untrained({}) == set()
    assert untrained({"model.frozen_text_layers": 1}) == {"embeddings", "encoder.layers1.0"}
    assert untrained({"model.frozen_image_layers": 1}) == {"image_embeddings", "encoder.layers2.0"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.image_width": 15}, "the image width, 15, is not a multiple of its 2 heads"),
        ({"model.text_coattention": [1, 0]}, "must be increasing"),
        ({"model.image_coattention": [3]}, "stay within the stream's 2 layers"),
        ({"model.text_coattention": [0], "model.image_coattention": [0, 1]}, "equally many"),
        ({"model.frozen_text_layers": 3}, "more than the stream's 2 layers"),
        (
            {"optim.groups": [TEXT_GROUP, {"patterns": ["pooler"], "lr_multiple": 2}]},
            "t_pooler.weight is in two",
        ),
    ],
)
def test_models_that_cannot_be_are_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, changes)


def test_a_run_that_ends_within_its_warm_up_says_so(tmp_path, capsys):
    prepared(tmp_path, {"optim.warmup_steps": 99})
    assert "within optim.warmup_steps=99" in capsys.readouterr().err


def test_a_rate_for_no_parameter_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"'\^nothing' in optim\.groups matches no"):
        prepared(tmp_path, {"optim.groups": [{"patterns": ["^nothing"], "lr_multiple": 2}]})


def test_a_size_that_the_named_bert_lacks_is_refused_before_any_download(tmp_path, capsys):
    with pytest.raises(UserError, match=r"has model\.text_width=768 .* with model\.text=null"):
        prepared(tmp_path, {"model.text": "bert-base-uncased"})
    assert "Downloading" not in capsys.readouterr().err


def test_a_new_tokenizer_spells_out_unseen_words_and_cuts_endless_questions(tmp_path):
    tokenizer = prepared(tmp_path).design.text.tokenizer
    assert tokenizer.encode("Is THIS cat?").tokens == ["[CLS]", "is", "this", "c", "##a", "##t", "?", "[SEP]"]
    assert tokenizer.encode("[SEP]").tokens.count("[SEP]") == 1
    assert len(tokenizer.encode("red " * 999)) == 512


@pytest.mark.slow
def test_the_layers_before_the_first_coattention_are_berts(tmp_path, monkeypatch):
    import transformers

    monkeypatch.delenv("RUNYARD_CACHE")  # so that BERT is downloaded only once
    sizes = {
        "text": "bert-base-uncased",
        "text_width": 768,
        "text_heads": 12,
        "text_layers": 7,
        "image_layers": 1,
    }
    recipe = prepared(tmp_path, {f"model.{key}": value for key, value in sizes.items()})
    model, seen = recipe.build_model().eval(), []
    model.encoder.c_layer[0].register_forward_pre_hook(lambda _, given: seen.append(given[2].pad(given[0])))
    texts = ["What colour is the Café's cat?", "Why?"]
    inputs = tensors(recipe, texts, [2, 2])
    folder = recipe.design.text.source.weight_files()[0].parent
    words = transformers.BertTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    assert torch.equal(inputs["tokens"], words["input_ids"])
    with torch.no_grad():
        model.logits(**inputs)
        expected = transformers.BertModel.from_pretrained(folder)(**words, output_hidden_states=True)
    present = inputs["has_token"]
    torch.testing.assert_close(seen[0][present], expected.hidden_states[6][present], atol=1e-4, rtol=1e-4)
