"""The flags of UnsupervisedMT's `main.py`, as settings of the `umt` recipe. Loads without torch or numpy."""

from collections.abc import Callable
from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.umt.consistency import FLAG_OF
from runyard.recipes.umt.directions import epoch_steps
from runyard.recipes.umt.optimizer_strings import OptimizerString, parse_optimizer
from runyard.recipes.umt.schedules import Weight, is_zero, weight_points
from runyard.spec.flag_table import (
    Derived,
    FlagTable,
    NoEffect,
    Original,
    Refused,
    Replaced,
    Rule,
    To,
    Translation,
    listed,
    optional_text,
    switch,
)
from runyard.spec.values import Tree, as_text, flatten

_SPLITS = ("train", "valid", "test")
_KEY_OF = {flag: key for key, flag in FLAG_OF.items()}
_DIRECTIONS = ("para_directions", "back_directions", "mono_directions", "pivo_directions")
_WEIGHTS = ("lambda_xe_para", "lambda_xe_back", "lambda_xe_mono", "lambda_xe_otfd", "lambda_xe_otfa")
_SWITCHES = (
    "share_lang_emb share_output_emb share_encdec_emb share_decpro_emb pretrained_out freeze_enc_emb "
    "freeze_dec_emb"
).split()
_NOISE = {"word_shuffle": "shuffle", "word_dropout": "dropout", "word_blank": "blank"}
_NO_LSTM = "the LSTM models are not implemented, only the Transformer"
_NO_DISCRIMINATOR = "the discriminator is not implemented"
_NO_LANGUAGE_MODEL = "the language-model options are not implemented"


def _whole(least: int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if type(value) is not int or value < least:
            raise ValueError(f"it takes a whole number from {least} up")
        return value

    return convert


def _unless(off: float) -> Callable[[Any], Any]:
    return lambda value: None if value == off else value


def _names(value: Any) -> list[str]:
    return [as_text(name) for name in listed(value)]


def _languages(value: Any) -> list[str]:
    if (names := _names(value)) != sorted(names):
        raise ValueError(f"the languages must be sorted, as in {','.join(sorted(names))}")
    return names


def _weight(value: Any) -> Weight:
    weight_points(as_text(value))
    return value


def _data_sets(*fields: str) -> Callable[[Any], Tree]:
    """`name:path,path,path;...`, where a path may be empty."""

    def convert(value: Any) -> Tree:
        sets: Tree = {}
        for entry in filter(None, (entry.strip() for entry in as_text(value).split(";"))):
            name, _, paths = entry.partition(":")
            if len(parts := [part.strip() for part in paths.split(",")]) != len(fields):
                raise ValueError(f"the entry '{entry}' is not of the form NAME:{','.join(fields).upper()}")
            if name in sets:
                raise ValueError(f"{name} is given twice")
            sets[name] = {field: path or None for field, path in zip(fields, parts, strict=True)}
        return sets

    return convert


def _optimizer(value: Any) -> OptimizerString | None:
    if value == "enc_optimizer":
        return None
    optimizer = parse_optimizer(as_text(value))
    if not optimizer.options.get("lr"):
        raise ValueError(f"it needs a rate above 0, as in {optimizer.name},lr=0.01")
    return optimizer


def _criterion(value: Any) -> tuple[str, int] | None:
    if value == "":
        return None
    metric, _, patience = as_text(value).partition(",")
    if not patience.isdecimal() or not metric.endswith("_valid"):
        raise ValueError("it takes a validation score and a number of epochs, as in bleu_en_fr_valid,10")
    return metric.removesuffix("_valid"), int(patience)


def _derive(values: Tree, original: Original, translation: Translation) -> None:
    _check_unused(values)
    derived = _data(values) | _model(values) | _embeddings(values) | _optimizers(values) | _length(values)
    if "seed" in values:
        derived["train.seed"] = max(0, values["seed"])
    if values.get("seed") == -1:
        translation.notes.append(Replaced("the seed is 0, not a random one").note("--seed -1"))
    has_weights = values["reload_model"] or (values | original.typed).get("train.init_from")
    if values.get("exp_id") and not has_weights:
        translation.missing.append(
            "the weights that --exp_id continues from: train.init_from=RUN, or use `runyard resume RUN`. The "
            "original's checkpoints are not read."
        )
    typed = {key: value for key, value in values.items() if key in original.recipe_keys and "." in key}
    if typed.keys() & {"train.steps", "train.epochs"}:
        derived = {key: value for key, value in derived.items() if key not in ("train.steps", "train.epochs")}
    translation.config = derived | translation.config


def _check_unused(values: Tree) -> None:
    for flag in _NOISE:
        if values[flag] and not values["mono_directions"]:
            raise UserError(
                f"--{flag} is {values[flag]}, but there are no --mono_directions to add noise to."
            )
    if values["pretrained_out"] and not values["pretrained_emb"]:
        raise UserError("--pretrained_out needs --pretrained_emb: a file, or `aligned` to learn them.")
    reloaded = [values["reload_model"] is not None, values["reload_enc"], values["reload_dec"]]
    if any(reloaded) and not all(reloaded):
        raise UserError("--reload_model, --reload_enc and --reload_dec go together: a model is loaded whole.")


def _data(values: Tree) -> Tree:
    config: Tree = {}
    for short, section in (("mono", "mono"), ("para", "parallel"), ("back", "back")):
        sets, most = values[f"{short}_dataset"], values[f"n_{short}"]
        has_text = any(short == "back" or files["train"] for files in sets.values())
        if has_text and not most:
            raise UserError(f"--{short}_dataset has training data, but --n_{short} is 0. -1 takes all of it.")
        if most and not has_text:
            raise UserError(f"--n_{short} is {most}, but --{short}_dataset has no training data.")
        config |= {f"data.{section}": sets, f"data.max_{section}": most if most > 0 else None}
    return config


def _model(values: Tree) -> Tree:
    config: Tree = {}
    for short, half in (("enc", "encoder"), ("dec", "decoder")):
        layers, shared = values[f"n_{short}_layers"], values[f"share_{short}"]
        if shared > layers:
            raise UserError(f"--share_{short} is {shared}, more than --n_{short}_layers, which is {layers}.")
        config[f"model.private_{half}_layers"] = layers - shared
    for key, encoder, decoder in (
        ("layers", "n_enc_layers", "n_dec_layers"),
        ("heads", "encoder_attention_heads", "decoder_attention_heads"),
        ("pre_norm", "encoder_normalize_before", "decoder_normalize_before"),
    ):
        config[f"model.{key}"] = values[encoder]
        config[f"model.decoder_{key}"] = None if values[decoder] == values[encoder] else values[decoder]
    return config


def _embeddings(values: Tree) -> Tree:
    """Besides files, --pretrained_emb takes the name of a way to learn them."""
    files = values["pretrained_emb"]
    if files in ([], ["aligned"], ["joint"]):
        return {"embeddings.method": files[0] if files else "random"}
    return {"embeddings.files": files}


def _optimizers(values: Tree) -> Tree:
    encoder = values["enc_optimizer"]
    if encoder is None:
        raise UserError("--enc_optimizer needs an optimizer, as in adam,lr=0.0001.")
    decoder, options = values["dec_optimizer"] or encoder, encoder.options
    config: Tree = {
        "optim.lr": options["lr"],
        "optim.decoder_lr_multiple": decoder.options["lr"] / options["lr"],
    }
    if (
        encoder.name == "adam"
        and "weight_decay" not in options
        and encoder.without_rate() == decoder.without_rate()
    ):
        moments = {"beta1": options["beta1"], "beta2": options["beta2"], "epsilon": options["eps"]}
        return config | flatten({"optim": {"name": "adam", **moments}})
    return config | {"optim.encoder": encoder.without_rate(), "optim.decoder": decoder.without_rate()}


def _length(values: Tree) -> Tree:
    size = values["n_para"] if values["epoch_size"] == -1 else values["epoch_size"]
    if size <= 0:
        raise UserError("--epoch_size must be above 0, or -1 together with an --n_para above 0.")
    steps = epoch_steps(size, values["batch_size"], sum(len(values[flag]) for flag in _DIRECTIONS))
    config: Tree = {"train.epoch_size": size, "train.eval_every": steps, "train.checkpoint_every": steps}
    config |= {"train.steps": 0} if values["eval_only"] else {"train.epochs": values["max_epoch"]}
    if values["stopping_criterion"]:
        config["train.metric"], config["train.patience"] = values["stopping_criterion"]
    return config


def _no_weight(value: Any) -> None:
    if not is_zero(as_text(value)):
        raise ValueError("the discriminator and the language-model options are not implemented")


_RULES: dict[str, Rule] = {
    "exp_name": NoEffect("runs are numbered, and name=NAME names one"),
    "exp_id": Derived(optional_text),
    "dump_path": NoEffect("runs are kept in runyard's home"),
    "save_periodic": NoEffect("train.keep_checkpoints says how many checkpoints stay"),
    "seed": Derived(_whole(-1)),
    # Model
    "transformer": Refused(_NO_LSTM, unless=(True,)),
    "attention": Refused(_NO_LSTM, unless=(True,)),
    **dict.fromkeys(("hidden_dim", "enc_dim"), Refused(_NO_LSTM, unless=(512,))),
    "proj_mode": Refused(_NO_LSTM, unless=("last",)),
    **{
        flag: Refused(_NO_LSTM, unless=(False,))
        for flag in ("lstm_proj", "share_lstm_proj", "init_encoded", "input_feeding", "share_att_proj")
    },
    "emb_dim": To("model.width"),
    "transformer_ffn_emb_dim": To("model.mlp_width"),
    **dict.fromkeys(("n_enc_layers", "n_dec_layers"), Derived(_whole(1))),
    **dict.fromkeys(("share_enc", "share_dec"), Derived(_whole(0))),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), Derived(_whole(1))),
    **dict.fromkeys(("encoder_normalize_before", "decoder_normalize_before"), Derived(switch)),
    "dropout": To("model.dropout"),
    "attention_dropout": To("model.attention_dropout"),
    "relu_dropout": To("model.activation_dropout"),
    "label_smoothing": To("model.label_smoothing"),
    **{flag: To(_KEY_OF[flag], switch) for flag in (*_SWITCHES, "otf_update_enc", "otf_update_dec")},
    "pretrained_emb": Derived(_names),
    "reload_model": To("train.init_from", lambda path: as_text(path) or None),
    **dict.fromkeys(("reload_enc", "reload_dec", "eval_only"), Derived(switch)),
    # Data
    "langs": To("data.langs", _languages),
    "mono_dataset": Derived(_data_sets(*_SPLITS)),
    "para_dataset": Derived(_data_sets(*_SPLITS)),
    "back_dataset": Derived(_data_sets("source", "target")),
    **dict.fromkeys(("n_mono", "n_para", "n_back"), Derived(_whole(-1))),
    "max_len": To("data.max_length"),
    "max_vocab": To("data.max_vocab", _unless(-1)),
    "group_by_size": To("data.group_by_length", switch),
    **dict.fromkeys(("vocab", "vocab_min_count"), NoEffect("the original's Transformer ignores it too")),
    # Objectives
    **{flag: To(_KEY_OF[flag], _names) for flag in _DIRECTIONS},
    **{flag: To(_KEY_OF[flag], _weight) for flag in _WEIGHTS},
    **{flag: To(f"objectives.denoise.{key}") for flag, key in _NOISE.items()},
    "otf_sample": To("objectives.pivot.temperature", _unless(-1)),
    "otf_backprop_temperature": Refused(
        "a Transformer takes no gradient through generation", unless=(-1, -1.0)
    ),
    "otf_num_processes": NoEffect("back-translations are generated in the training process"),
    "otf_sync_params_every": Replaced("back-translation always uses the current weights"),
    # Training and evaluation
    "batch_size": To("train.batch_size", _whole(1)),
    **dict.fromkeys(("enc_optimizer", "dec_optimizer"), Derived(_optimizer)),
    "clip_grad_norm": To("optim.clip", _unless(0)),
    "epoch_size": Derived(_whole(-1)),
    "max_epoch": Derived(_whole(0)),
    "stopping_criterion": Derived(_criterion),
    "beam_size": To("decode.beam_size", lambda size: max(1, _whole(-1)(size))),
    "length_penalty": To("decode.length_penalty"),
    # What is not built is refused, unless it has the original's default.
    **dict.fromkeys(("lambda_dis", "lambda_lm"), Derived(_no_weight)),
    **{
        flag: Refused(_NO_DISCRIMINATOR, unless=(0, 0.0, False))
        for flag in ("n_dis", "dis_dropout", "dis_clip", "dis_smooth", "reload_dis")
    },
    "dis_input_proj": Refused(_NO_DISCRIMINATOR, unless=(True,)),
    "dis_layers": Refused(_NO_DISCRIMINATOR, unless=(3,)),
    "dis_hidden_dim": Refused(_NO_DISCRIMINATOR, unless=(128,)),
    "dis_optimizer": Refused(_NO_DISCRIMINATOR, unless=("rmsprop,lr=0.0005",)),
    **{
        f"lm_{name}": Refused(_NO_LANGUAGE_MODEL, unless=(0, False))
        for name in ("before", "after", "share_enc", "share_dec", "share_emb", "share_proj")
    },
}

FLAGS = FlagTable(
    rules=_RULES,
    defaults={
        **dict.fromkeys((*_DIRECTIONS, "mono_dataset", "para_dataset", "back_dataset"), ""),
        **dict.fromkeys(("pretrained_emb", "reload_model", "stopping_criterion"), ""),
        **dict.fromkeys((*_WEIGHTS, *_NOISE, "n_mono", "n_para", "n_back", "share_enc", "share_dec"), 0),
        **dict.fromkeys((*_SWITCHES, "reload_enc", "reload_dec", "eval_only"), False),
        **dict.fromkeys(("encoder_normalize_before", "decoder_normalize_before"), False),
        **dict.fromkeys(("n_enc_layers", "n_dec_layers"), 4),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 8),
        "transformer_ffn_emb_dim": 2048,
        "batch_size": 32,
        "enc_optimizer": "adam,lr=0.0003",
        "dec_optimizer": "enc_optimizer",
        "clip_grad_norm": 5,
        "epoch_size": 100_000,
        "max_epoch": 100_000,
    },
    config={"train.log_every": 50},
    derive=_derive,
)
