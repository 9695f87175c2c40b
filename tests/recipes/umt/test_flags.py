"""The original's flags, and the messages for settings that contradict each other."""

import subprocess
import sys

import pytest
import yaml
from recipes.umt.toy import README, prepared, tiny_config
from train.training import changed

from runyard.base.errors import UserError
from runyard.recipes import examples
from runyard.recipes.umt.config import UMTConfig
from runyard.recipes.umt.flags import FLAGS
from runyard.spec.flag_table import Original
from runyard.spec.settings import validate
from runyard.spec.values import flatten, plain


def settings(flags=""):
    """The README's command with more flags, of which `~` is an empty value."""
    words = [word.replace("~", "") for word in flags.split()]
    config = validate(UMTConfig, changed({}, plain(FLAGS(Original(flags=[*README, *words])).config)))
    return flatten(config.model_dump(mode="json"))


def test_umt_wmt_is_the_readme_command():
    example = validate(UMTConfig, yaml.safe_load(examples()["umt-wmt"].read_bytes())["config"])
    ours, theirs = flatten(example.model_dump(mode="json")), settings()
    spelled_out = (
        "data.mono",
        "data.parallel",
        "embeddings.files",
        "model.mlp_width",
        "objectives.back",
        "objectives.parallel",
    )
    different = {key for key in ours if ours[key] != theirs.get(key) and not key.startswith(spelled_out)}
    assert different == {
        "objectives.denoise.directions",
        "objectives.pivot.directions",
        "objectives.pivot.autoencoding_weight",
    }
    assert (theirs["model.mlp_width"], theirs["train.eval_every"], theirs["optim.beta1"]) == (2048, 3907, 0.5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--n_dec_layers 6 --share_dec 2", {"model.decoder_layers": 6, "model.private_decoder_layers": 4}),
        ("--decoder_normalize_before ON", {"model.pre_norm": False, "model.decoder_pre_norm": True}),
        (
            "--label-smoothing 0.1 --relu_dropout 0.2",
            {"model.label_smoothing": 0.1, "model.activation_dropout": 0.2},
        ),
        (
            "--clip_grad_norm 0 --max_vocab -1 --seed 7",
            {"optim.clip": None, "data.max_vocab": None, "train.seed": 7},
        ),
        (
            "--enc_optimizer adam,lr=1e-3,beta1=0.9",
            {"optim.lr": 1e-3, "optim.beta1": 0.9, "optim.encoder": None},
        ),
        (
            "--dec_optimizer sgd,lr=0.0002",
            {"optim.encoder": "adam", "optim.decoder": "sgd", "optim.decoder_lr_multiple": 2},
        ),
        ("--n_mono 100 --otf_sample 0.7", {"data.max_mono": 100, "objectives.pivot.temperature": 0.7}),
        ("--beam_size 4 --eval_only 1", {"decode.beam_size": 4, "train.steps": 0, "train.epochs": None}),
        ("--pretrained_emb ~ --pretrained_out 0", {"embeddings.method": "random"}),
        ("--n_dis 0 --lambda_dis 0.0 --lm_share_emb False --attention True", {"model.layers": 4}),
    ],
)
def test_flags_become_settings(flags, expected):
    found = settings(flags)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--transformer False", "--transformer LSTM"),
        ("--attention False", "--attention LSTM"),
        ("--n_dis 1", "--n_dis discriminator"),
        ("--lambda_dis 1", "--lambda_dis discriminator"),
        ("--lm_after 2", "--lm_after language-model"),
        ("--otf_backprop_temperature 1", "--otf_backprop_temperature"),
        ("--n_enc_layer 2", "--n_enc_layers"),
        ("--langs fr,en", "--langs sorted"),
        ("--langs en", "--langs"),
        ("--langs de,en", "--langs --mono_dataset"),
        ("--mono_directions en,de", "--mono_directions --langs"),
        ("--mono_directions en,en", "--mono_directions twice"),
        ("--mono_dataset en:a,,", "--mono_directions --mono_dataset"),
        ("--mono_dataset en:a", "--mono_dataset TRAIN,VALID,TEST"),
        (
            "--mono_directions en --pivo_directions en-fr-en",
            "--mono_dataset --mono_directions --pivo_directions",
        ),
        ("--mono_directions ~ --lambda_xe_mono 0", "--word_shuffle --mono_directions"),
        ("--pivo_directions en-fr", "--pivo_directions en-fr-en"),
        ("--pivo_directions en-en-fr", "--pivo_directions differ"),
        ("--pivo_directions en-fr-en,en-fr-fr", "--pivo_directions --lambda_xe_otfa"),
        ("--pivo_directions en-fr-en,en-fr-fr --lambda_xe_otfa 1", "--pivo_directions --para_dataset"),
        ("--pivo_directions ~", "--lambda_xe_otfd --pivo_directions"),
        ("--lambda_xe_otfd 0", "--lambda_xe_otfd --pivo_directions"),
        ("--lambda_xe_para 1", "--lambda_xe_para --para_directions"),
        ("--lambda_xe_mono 5:1,5:0", "--lambda_xe_mono rise"),
        ("--lambda_xe_otfd 0:1,300000:0", "--lambda_xe_mono --lambda_xe_otfd 300000"),
        ("--para_directions en-fr --lambda_xe_para 1", "--para_directions --para_dataset"),
        ("--back_directions en-fr --lambda_xe_back 1", "--back_directions --back_dataset"),
        ("--back_dataset en-fr:a,b", "--back_dataset --n_back"),
        ("--back_dataset en-fr:a,b --n_back -1", "--back_dataset --back_directions"),
        ("--para_dataset en-fr:,valid,test.XX", "--para_dataset XX"),
        ("--n_mono 0", "--n_mono --mono_dataset"),
        ("--n_para -1", "--n_para --para_dataset"),
        ("--share_enc 5", "--share_enc --n_enc_layers"),
        ("--share_lang_emb False", "--share_output_emb --share_lang_emb"),
        ("--emb_dim 100", "--emb_dim --encoder_attention_heads"),
        ("--pretrained_emb a,b", "--pretrained_emb --share_lang_emb"),
        ("--pretrained_emb ~", "--pretrained_out --pretrained_emb"),
        ("--share_encdec_emb 1 --freeze_enc_emb 1", "--share_encdec_emb --freeze_enc_emb --freeze_dec_emb"),
        ("--otf_update_enc 0 --otf_update_dec 0", "--otf_update_enc --otf_update_dec"),
        ("--word_shuffle 0.5", "--word_shuffle"),
        ("--stopping_criterion bleu_en_de_valid,3", "--stopping_criterion --para_dataset"),
        ("--stopping_criterion bleu_en_fr_test,3", "--stopping_criterion validation"),
        ("--enc_optimizer adam,rate=1", "--enc_optimizer 'rate'"),
        ("--enc_optimizer sgd", "--enc_optimizer sgd,lr="),
        ("--epoch_size -1", "--epoch_size --n_para"),
        ("--reload_model run", "--reload_model --reload_enc --reload_dec"),
    ],
)
def test_a_refusal_names_the_flags_involved(flags, named):
    with pytest.raises(UserError) as caught:
        settings(flags)
    assert [word for word in named.split() if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.train": "train.en"}, "needs XX where the language goes"),
        ({"data.mono.en.train": "a"}, "both give monolingual text"),
        ({"objectives.denoise.weight": 0, "objectives.pivot.weight": 0}, "nothing in objectives.denoise"),
        ({"embeddings.method": "random", "objectives.pivot.word_by_word_steps": 5}, "needs cross-lingual"),
        ({"embeddings.method": "joint", "embeddings.files": "a.vec"}, "cannot be used together"),
        ({"model.private_decoder_layers": 2}, "the decoder has only 1"),
        ({"optim.encoder": "adam,lr=0.1"}, "set optim.lr"),
    ],
)
def test_contradictory_settings_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        validate(UMTConfig, tiny_config(changes))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--from en --to it --prompt a", "--to is 'it', but this model knows de, en, fr"),
        ("--from en --prompt a", "as in --from de --to en"),
        ("--from en --to fr --prompt a --length-penalty 2", "needs a --beam-size above 1"),
        ("--temperature 1 --beam-size 2", "give one"),
        ("--from en --to fr --prompt " + "a," * 501, "line 1 has over 1,000 pieces"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_options_for_translating_are_refused(corpus, words, message):
    recipe = prepared({"data.langs": "de,en,fr", "embeddings.method": "random"})
    with pytest.raises(UserError, match=message):
        recipe.sample(recipe.build_model(), recipe.Options.parse(words.split(), corpus))


def test_flags_and_logs_are_read_without_numpy_or_torch():
    script = "import sys, runyard.recipes.umt.importing; print(sorted({'numpy', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
