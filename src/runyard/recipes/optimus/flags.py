"""The flags of Optimus's `run_lm_vae_training.py`. Loads without torch."""

import posixpath
from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.optimus.config import BASE_SIZE
from runyard.spec.flag_table import (
    Derived,
    FlagTable,
    NoEffect,
    Original,
    Refused,
    To,
    Translation,
    one_of,
    optional_text,
    switch,
    whole_number,
)
from runyard.spec.values import Tree

_OWN_FOLDER = NoEffect("each run has its own folder")
_NEVER_READ = NoEffect("the original never reads it")
_NO_DEBUGGER = Refused("the recipe does not wait for a remote debugger", unless=("",))
_BASE_MODELS = {"encoder": "bert-base-cased", "decoder": "gpt2"}
# These share most of its flags, but train other models or with other losses.
_OTHER_PROGRAMS = (
    "run_lm_ae_",
    "run_lm_causal_",
    "run_lm_finetuning",
    "run_lm_gpt2_",
    "run_lm_vae_label_",
    "run_lm_vae_pretraining",
    "run_spacefusion_",
)


def _positive_or_off(value: Any) -> int | None:
    return value if whole_number(value) > 0 else None


def _whole_epochs(value: Any) -> int:
    """The original reads a float and drops its fraction."""
    if type(value) not in (int, float):
        raise ValueError("it takes a number")
    return int(value)


def _derive(values: Tree, original: Original, translation: Translation) -> None:
    config, notes = translation.config, translation.notes
    accumulation = values["gradient_accumulation_steps"]
    translation.set_batch(values["per_gpu_train_batch_size"], accumulation=accumulation)
    if accumulation > 1:
        notes.append(
            "β moves once an optimizer step, where the original moves it for each accumulated batch."
        )
    if not (values["do_train"] or values["do_eval"]):
        raise UserError("the command has neither --do_train nor --do_eval, so there is nothing to do.")
    if not values["do_train"] or values["max_steps"]:
        del config["train.epochs"]
        config["train.steps"] = values["max_steps"] if values["do_train"] else 0
    elif not config["train.epochs"]:
        raise UserError(
            "--num_train_epochs counts whole epochs, so it must be 1 or more; or use --max_steps."
        )
    evaluates = values["do_eval"] or values["evaluate_during_training"]
    if evaluates and "data.valid" not in config:
        notes.append("With no --eval_data_file, the end of the training file is held back for evaluation.")
    elif not evaluates:
        config["data.valid_fraction"] = 0
        if config.pop("data.valid", None):
            notes.append("--eval_data_file has no effect without --do_eval.")
    if values["evaluate_during_training"]:
        config["train.eval_every"] = config["train.log_every"]
    if values["no_cuda"]:
        config["train.device"] = "cpu"
    _precision(values, translation)
    _checkpoint(values, original, translation)
    for stack in _BASE_MODELS:
        _starting_stack(stack, values, original, translation)


def _precision(values: Tree, translation: Translation) -> None:
    level = values.get("fp16_opt_level")
    if not values["fp16"]:
        translation.notes += ["--fp16_opt_level has no effect without --fp16."] if level else []
    elif level == "O3":
        raise UserError(
            "--fp16_opt_level O3 cannot be honoured: fp16 keeps float32 weights, as O1 and O2 do."
        )
    else:
        translation.config["train.precision"] = "fp32" if level == "O0" else "fp16"
        translation.sources["train.precision"] = "--fp16"


def _checkpoint(values: Tree, original: Original, translation: Translation) -> None:
    """The original loads its own checkpoint to fine-tune, and to evaluate without training."""
    given = [f"--{flag}" for flag in ("checkpoint_dir", "gloabl_step_eval") if flag in values]
    if values["do_train"] and not values["use_pretrained_model"]:
        translation.notes += [f"{flag} has no effect without --use_pretrained_model." for flag in given]
    elif original.typed.get("train.init_from"):
        translation.notes += [f"train.init_from takes the place of {flag}." for flag in given]
    else:
        cause = "--use_pretrained_model" if values["do_train"] else "--do_eval without --do_train"
        translation.missing.append(
            f"a trained model, for {cause}: train.init_from=RUN. The original's checkpoints are pickles, "
            "which are not read."
        )


def _starting_stack(stack: str, values: Tree, original: Original, translation: Translation) -> None:
    key, name = f"model.{stack}", values[f"{stack}_model_name_or_path"]
    for flag in (f"{stack}_config_name", f"{stack}_tokenizer_name"):
        if values.get(flag) not in (None, name):
            raise UserError(
                f"--{flag} cannot be honoured: the config and tokenizer are read from the model, {name}. Put "
                f"all three in one folder, and give that as --{stack}_model_name_or_path."
            )
    is_resized = any(original.typed.get(f"model.{size}") not in (None, BASE_SIZE[size]) for size in BASE_SIZE)
    if is_resized and name == _BASE_MODELS[stack] and key not in original.typed:
        translation.config[key] = None
        translation.notes.append(f"The size that you gave replaces {name}: the {stack} starts from scratch.")


_TABLE = FlagTable(
    rules={
        "train_data_file": To("data.train", str),
        "eval_data_file": To("data.valid", str),
        "dataset": To("data.labelled", lambda name: name == "Yelp"),
        "block_size": To("data.max_words", _positive_or_off),
        "encoder_model_type": Derived(one_of({"bert": "bert"})),
        "decoder_model_type": Derived(one_of({"gpt2": "gpt2"})),
        "encoder_model_name_or_path": To("model.encoder", str),
        "decoder_model_name_or_path": To("model.decoder", str),
        "latent_size": To("model.latent_size"),
        "latent_as_gpt_memory": To("model.latent_as_memory", switch),
        "latent_as_gpt_emb": To("model.latent_as_embedding", switch),
        "beta": To("model.beta"),
        "dim_target_kl": To("model.dim_target_kl"),
        "ratio_zero": To("model.ratio_zero"),
        "ratio_increase": To("model.ratio_increase"),
        "length_weighted_loss": To("model.length_weighted_loss", switch),
        "use_deterministic_connect": To("model.deterministic_connect", switch),
        "learning_rate": To("optim.lr"),
        "adam_epsilon": To("optim.epsilon"),
        "weight_decay": To("optim.weight_decay"),
        "warmup_steps": To("optim.warmup_steps"),
        "max_grad_norm": To("optim.clip"),
        "num_train_epochs": To("train.epochs", _whole_epochs),
        "seed": To("train.seed"),
        "save_steps": To("train.checkpoint_every", _positive_or_off),
        "logging_steps": To("train.log_every"),
        "max_steps": Derived(_positive_or_off),
        "per_gpu_train_batch_size": Derived(whole_number),
        "gradient_accumulation_steps": Derived(whole_number),
        "do_train": Derived(switch),
        "do_eval": Derived(switch),
        "evaluate_during_training": Derived(switch),
        "no_cuda": Derived(switch),
        "fp16": Derived(switch),
        "output_dir": _OWN_FOLDER,
        "overwrite_output_dir": _OWN_FOLDER,
        "per_gpu_eval_batch_size": NoEffect("the metrics do not depend on the batch size"),
        "use_philly": NoEffect("progress and metrics are always recorded"),
        "overwrite_cache": NoEffect("the cache follows the contents of the data and the tokenizers"),
        "fb_mode": NoEffect("the original overwrites it too, and uses free bits whenever β is above 0"),
        "max_seq_length": NoEffect("the original ignores it too; --block_size limits the length"),
        "mlm": Refused("the decoder is not a masked language model", unless=(False,)),
        "do_lower_case": Refused("case follows the tokenizers; lower-case the data instead", unless=(False,)),
        "use_pretrained_model": Derived(switch),
        "checkpoint_dir": Derived(),
        "gloabl_step_eval": Derived(whole_number),
        "fp16_opt_level": Derived(one_of({level: level for level in ("O0", "O1", "O2", "O3")})),
        **dict.fromkeys(("encoder_config_name", "encoder_tokenizer_name"), Derived(optional_text)),
        **dict.fromkeys(("decoder_config_name", "decoder_tokenizer_name"), Derived(optional_text)),
        **dict.fromkeys(("use_pretrained_vae", "eval_all_checkpoints", "cache_dir"), _NEVER_READ),
        **dict.fromkeys(("server_ip", "server_port"), _NO_DEBUGGER),
        "ExpName": NoEffect("the original overwrites it too; name=NAME names a run"),
        "mlm_probability": NoEffect("it is for --mlm"),
        "local_rank": NoEffect("runyard starts the processes, and gives each its rank"),
        "do_eval_rec": Refused("`runyard eval RUN --at STEP` scores a checkpoint", unless=(False,)),
        "save_bert_gpt_init": Refused(
            "it only copies the starting weights, which runyard keeps in its cache", unless=(False,)
        ),
        "use_random_weight": Refused(
            "model.encoder=null and model.decoder=null start from random weights", unless=(False,)
        ),
    },
    defaults={
        "block_size": -1,
        "encoder_model_name_or_path": "bert-base-cased",
        "decoder_model_name_or_path": "gpt2",  # the original's default names a BERT, by a slip
        "dim_target_kl": 3.0,
        "num_train_epochs": 1,
        "max_steps": -1,
        "use_pretrained_model": False,
        "per_gpu_train_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "seed": 42,
        "save_steps": 50,
        "logging_steps": 50,
        **dict.fromkeys(("do_train", "do_eval", "evaluate_during_training", "no_cuda", "fp16"), False),
    },
    config={"data.shuffle": False, "optim.epsilon_style": "tensorflow"},
    derive=_derive,
)


def _translate(original: Original) -> Translation:
    if (program := posixpath.basename(original.program or "")).startswith(_OTHER_PROGRAMS):
        raise UserError(
            f"the recipe stands in for run_lm_vae_training.py, and {program} trains in another way. Leave "
            "out --recipe to run that program itself."
        )
    return _TABLE(original)


FLAGS = _translate
