"""The flags of Optimus's `run_lm_vae_training.py`. Loads without torch."""

from typing import Any

from runyard.base.errors import UserError
from runyard.spec.flag_table import (
    Derived,
    FlagTable,
    NoEffect,
    Original,
    Refused,
    To,
    Translation,
    one_of,
    switch,
    whole_number,
)
from runyard.spec.values import Tree

_OWN_FOLDER = NoEffect("each run has its own folder")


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
    if values["do_eval"] and "data.valid" not in config:
        notes.append("With no --eval_data_file, the end of the training file is held back for evaluation.")
    elif not values["do_eval"]:
        config["data.valid_fraction"] = 0
        if config.pop("data.valid", None):
            notes.append("--eval_data_file has no effect without --do_eval.")
    if values["evaluate_during_training"]:
        config["train.eval_every"] = config["train.log_every"]
    if values["no_cuda"]:
        config["train.device"] = "cpu"
    if values["fp16"]:
        config["train.precision"], translation.sources["train.precision"] = "fp16", "--fp16"


FLAGS = FlagTable(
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
        "use_pretrained_model": Refused(
            "the original's checkpoints are pickles; train.init_from starts from a run", unless=(False,)
        ),
    },
    defaults={
        "block_size": -1,
        "encoder_model_name_or_path": "bert-base-cased",
        "decoder_model_name_or_path": "gpt2",  # the original's default names a BERT, by a slip
        "dim_target_kl": 3.0,
        "num_train_epochs": 1,
        "max_steps": -1,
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
