"""The flags of ml-notes' main_gpt2.py, and the keys of its params files and of ConnorJL/GPT2's."""

import math
import os
import sys
from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.gpt2.params import is_built_in, read_params
from runyard.spec.flag_table import (
    Derived,
    FlagTable,
    NoEffect,
    Original,
    Refused,
    Rule,
    To,
    Translation,
    one_of,
    switch,
)
from runyard.spec.values import Tree, as_text

_DEFAULT_PARAMS = "117M.json"
_DEFAULT_CORES = 8
_DEFAULT_STEPS = 2000
_NO_END = -1


def _text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        raise ValueError("it takes one name")
    return "" if value is None else as_text(value)


def _count(value: Any) -> int:
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value != int(value):
        raise ValueError("it takes a whole number from 1 up")
    return int(value)


def _length(value: Any) -> int:
    return int(value) if value in (0, _NO_END, "0", str(_NO_END)) and value is not False else _count(value)


def _paths(value: Any) -> list[str]:
    """Commas separate them. Several words are what a shell leaves of a glob."""
    return [_text(item) for item in (value if isinstance(value, list) else [value]) if item not in ("", None)]


def _load(original: Original, given: Tree) -> Tree:
    if isinstance(name := given.get("params", _DEFAULT_PARAMS), bool | list | dict) or not name:
        raise UserError("--params takes the name of one JSON file, such as 117M.json.")
    params = read_params(str(name), original.local(str(name)))
    if given.keys() & _PER_CORE:  # a flag wins under either of its names
        return {key: value for key, value in params.items() if key not in _PER_CORE}
    return params


def _derive(values: Tree, original: Original, translation: Translation) -> None:
    if is_built_in(name := values["params"], original.local(name)):
        translation.notes.append(f"There is no file {name}, so the built-in settings of that name are used.")
    if tpu := values.get("tpu") or values.get("master"):
        translation.config["train.device"], translation.sources["train.device"] = "xla", "--tpu"
        translation.notes.append(
            f"The name {tpu} is not used: the job takes the TPU of the machines that it starts on."
        )
    elif "tpu" in values:
        translation.notes.append("An empty --tpu selects no device; a TPU takes train.device=xla.")
    datasets = [
        part.strip()
        for path in values.get("dataset", [])
        for part in ([path] if os.path.exists(original.local(path)) else path.split(","))
        if part.strip()
    ]
    if folder := values.get("export_dataset"):
        if not datasets:
            raise UserError("--export_dataset needs --dataset, the tokens to write.")
        paths = map(original.local, [*datasets, folder])
        translation.command = [sys.executable, "-P", "-m", "runyard", "data", "export", *paths]
        translation.notes[:] = ["With --export_dataset the job writes that file and trains nothing."]
        return
    if datasets:
        translation.config["data.train"] = datasets[0] if len(datasets) == 1 else datasets
        translation.notes.append(
            "Part of the data is held back for validation; data.valid_fraction=0 trains on all of it."
        )
    else:
        translation.notes.append("Without --dataset the original trains on made-up tokens; runyard does not.")
    if values.get("model_dir"):
        translation.config["train.model_dir"] = values["model_dir"]
    if values.get("embed_dropout"):
        translation.notes.append("embed_dropout applies to the summed embeddings here, not to their tables.")
    _restore(values, translation)
    _batch(values, original, translation)
    _schedule(values, translation)
    _note_idle_optimizer_keys(values, translation)


def _restore(values: Tree, translation: Translation) -> None:
    weights_only = values.get("restore_trainable_variables")
    if folder := values.get("restore_dir"):
        translation.config["train.init_from"] = folder
        translation.config["train.restore"] = "weights" if weights_only else "everything"
    elif weights_only:
        raise UserError(
            "--restore_trainable_variables needs --restore_dir, the folder that holds the weights."
        )


def _is_connorjls(values: Tree) -> bool:
    """Those files give the global batch, and no batch for each core."""
    return "train_batch_size" in values and not values.keys() & _PER_CORE


def _batch(values: Tree, original: Original, translation: Translation) -> None:
    cores = values.get("num_cores", original.devices if original.devices > 1 else _DEFAULT_CORES)
    if _is_connorjls(values):
        translation.set_batch(math.ceil(values["train_batch_size"] / cores), devices=cores)
        translation.config["train.batch_size"] = values["train_batch_size"]
        return
    if len(sizes := {values[key] for key in values.keys() & _PER_CORE}) > 1:
        raise UserError("batch_per_core and batch_size_per_core are one setting, with two values; keep one.")
    translation.set_batch(sizes.pop() if sizes else 1, devices=cores)
    if "train_batch_size" in values:
        translation.notes.append(
            "train_batch_size has no effect, as in the original: each core has its batch."
        )


def _schedule(values: Tree, translation: Translation) -> None:
    config, end = translation.config, values.get("max_steps")
    decays = values.get("warmup_steps") is not None
    if decays:
        config |= {
            "optim.warmup_steps": values["warmup_steps"],
            "optim.schedule": "cosine",
            "optim.schedule_steps": end,
        }
    wanted, loop = values.get("train_steps", _DEFAULT_STEPS), values["iterations"]
    config["train.log_every"] = config["train.checkpoint_every"] = loop
    if _is_connorjls(values) and end is not None:  # there, train_steps are the steps between evaluations
        config["train.steps"] = end
        config["train.eval_every"] = values["train_steps"] if values.get("train_steps", 0) > 0 else "auto"
        return
    steps = math.inf if wanted == _NO_END else math.ceil(wanted / loop) * loop
    if end is not None and steps >= end and (decays or wanted == _NO_END):
        config["train.steps"] = end
        if steps > end:
            theirs = "never stops" if wanted == _NO_END else f"runs {steps:,} steps"
            idle = ", where the rate reaches 0" if decays else ""
            translation.notes.append(f"The original {theirs}. This run ends at max_steps, {end:,}{idle}.")
    elif wanted == _NO_END:
        raise UserError("train_steps -1 asks for a run without an end; give max_steps, or a number of steps.")
    else:
        config["train.steps"] = steps
        config["train.count_from_restored"] = config.get("train.restore") == "everything"
        if end is not None and not decays:
            translation.notes.append("max_steps has no effect: without warmup_steps the rate is constant.")


def _note_idle_optimizer_keys(values: Tree, translation: Translation) -> None:
    idle = ["decay_type", "decay_exponent"]
    if values["opt_name"] == "adafactor":
        idle = ["epsilon", "decay_exponent" if values.get("decay_type") == "adam" else "beta2"]
    if given := [key for key in idle if key in values]:
        translation.notes.append(f"This optimizer does not use {' or '.join(given)}.")


_PER_CORE = {"batch_size_per_core", "batch_per_core"}
_DECAY_TYPE = one_of({"pow": "pow", "none": "pow", "adam": "adam"})
_SAMPLING = NoEffect("`runyard sample` generates text")
_EVALUATION = NoEffect("evaluation takes the whole validation split, in the training's micro-batches")
_DATA = NoEffect("--dataset names the data")
_WHICH_TPU = NoEffect("the job takes the TPU of the machine that it starts on")
# main_gpt2.py takes its flags from a ResNet trainer, and these do nothing in it.
_NEVER_READ = (
    "use_tpu data_dir resnet_depth mode num_train_images num_eval_images num_label_classes steps_per_eval "
    "eval_timeout skip_host_call num_parallel_calls num_prefetch_threads prefetch_depth_auto_tune "
    "bigtable_project bigtable_instance bigtable_table bigtable_train_prefix bigtable_eval_prefix "
    "bigtable_column_family bigtable_column_qualifier data_format transpose_input export_dir "
    "base_learning_rate momentum label_smoothing log_step_count_steps enable_lars poly_rate use_cache "
    "cache_decoded_image use_async_checkpointing stop_threshold use_eval_runner use_train_runner image_size "
    "distributed_group_size output_summaries enable_auto_tracing gin_config gin_bindings"
).split()
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_NEVER_READ, NoEffect("the original ignores it too")),
    **dict.fromkeys(("tpu", "master"), Derived(_text)),
    **dict.fromkeys(("tpu_zone", "tpu_job_name", "tpu_cores_per_host", "gcp_project"), _WHICH_TPU),
    "iterations_per_loop": NoEffect("the original overwrites it too, with the params file's iterations"),
    "num_cores": Derived(_count),
    "params": Derived(_text),
    "model_dir": Derived(_text),
    "restore_dir": Derived(_text),
    "restore_trainable_variables": Derived(switch),
    "dataset": Derived(_paths),
    "export_dataset": Derived(_text),
    "n_layer": To("model.layers"),
    "n_embd": To("model.width"),
    "n_head": To("model.heads"),
    "n_ctx": To("model.context"),
    "n_vocab": To("model.vocab_size"),
    "embed_dropout": To("model.embedding_dropout"),
    "attn_dropout": To("model.attention_dropout"),
    "res_dropout": To("model.residual_dropout"),
    "scale_by_in": To("model.scale_by_in", switch),
    "scale_by_depth": To("model.scale_by_depth", switch),
    "only_train_transformer_layers": To("model.freeze_embeddings", switch),
    "model": Refused("the recipe has one model, GPT2", unless=("GPT2",)),
    **dict.fromkeys(sorted(_PER_CORE), Derived(_count)),
    "train_batch_size": Derived(_count),
    "iterations": Derived(_count),
    "train_steps": Derived(_length),
    "max_steps": Derived(_count),
    "warmup_steps": Derived(),
    "precision": To("train.precision", one_of({"float32": "fp32", "bfloat16": "bf16"})),
    "memory_saving_gradients": To("train.activation_checkpointing", switch),
    "memory_saving_checkpoints": NoEffect("memory_saving_gradients recomputes each block on its own"),
    "colocate_gradients": NoEffect("it only places operations on a TPU"),
    "opt_name": To("optim.name", one_of({"adam": "adamw", "adafactor": "adafactor"})),
    "lr": To("optim.lr"),
    "beta1": To("optim.beta1"),
    "beta2": To("optim.beta2"),
    "epsilon": To("optim.epsilon"),
    "weight_decay": To("optim.weight_decay"),
    "decay_type": To("optim.decay_type", lambda name: _DECAY_TYPE("none" if name is None else name)),
    "decay_exponent": To("optim.decay_exponent"),
    "encoder_path": NoEffect("the tokenizer comes with the restored weights, or is GPT-2's"),
    "model_path": NoEffect("--model_dir names the place for checkpoints"),
    **dict.fromkeys(("data_path", "input"), _DATA),
    **dict.fromkeys(("predict_path", "predict_batch_size", "top_k", "length", "text_len"), _SAMPLING),
    **dict.fromkeys(("eval_steps", "eval_batch_size"), _EVALUATION),
}

FLAGS = FlagTable(
    rules=_RULES,
    defaults={
        "params": _DEFAULT_PARAMS,
        "iterations": 20,
        "precision": "float32",
        "opt_name": "adam",
        "scale_by_in": False,
        "scale_by_depth": False,
    },
    config={"optim.clip": None, "optim.epsilon_style": "tensorflow", "optim.decay_vectors": True},
    load=_load,
    derive=_derive,
)
