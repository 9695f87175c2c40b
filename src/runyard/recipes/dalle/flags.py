"""The keys of miniDALL-E's configs.yml, which are also its flags. Loads without torch."""

import os
from typing import Any

from runyard.base.errors import UserError
from runyard.recipes.dalle.options import top_k_at
from runyard.spec.flag_table import (
    Derived,
    FlagTable,
    NoEffect,
    Original,
    Refused,
    To,
    Translation,
    listed,
    one_of,
    optional_text,
    switch,
    whole_number,
)
from runyard.spec.values import Tree

_CLIP_SIZE, _YOU_TOKEN_TO_ME_SIZE, _CODES = 49_408, 8192, 1024
_CLIP_FILE = "models/bpe/bpe_simple_vocab_16e6.txt"
_OWN_FILE = "models/bpe/bpe_yttm_vocab.txt"  # the original's configs name it, but it does not come with them
_THRESHOLD = 0.99  # of the original's generate.py
_SYNTHETIC_PICTURES, _STAND_IN_PICTURES = 60_000, 16

_ONE_UPDATE_A_STEP = NoEffect("it only groups updates into one call to the device")
_READ_ONCE = NoEffect("the pictures are tokenized once, so training loads no files")
_FIXED_PLACES = NoEffect("the first stage holds the embeddings, and the last the output layer")


def _has_plateau(scheduler: Any) -> bool:
    if scheduler == "multi_step":
        raise ValueError("that schedule is not implemented; the recipe takes ReduceLROnPlateau or constant")
    return scheduler is not None and one_of({"ReduceLROnPlateau": True, "constant": False})(scheduler)


def _derive(values: Tree, original: Original, translation: Translation) -> None:
    if "batch_size" not in values:
        raise UserError("batch_size is not set. Name a config of configs.yml, as in --config L16.")
    accumulation, replicas = values["gradient_accumulation"], values["replication_factor"]
    translation.set_batch(values["batch_size"], devices=replicas, accumulation=accumulation)
    _precision(values, translation)
    _schedule(values, translation)
    _pictures(values, translation)
    _text(values, original, translation)
    if values["wandb"]:
        translation.track.append("wandb")
        translation.env["WANDB_PROJECT"] = values.get("wandb_project_name", "miniDALL-E")
    elif "wandb_project_name" in values:
        translation.notes.append("wandb_project_name has no effect here: wandb is off.")


def _precision(values: Tree, translation: Translation) -> None:
    config, notes = translation.config, translation.notes
    config["train.precision"] = "fp16" if values["fp16"] else "fp32"
    if values["fp16"]:
        config["train.loss_scale"], translation.sources["train.loss_scale"] = (
            values["loss_scaling"],
            "loss_scaling",
        )
        if values["stochastic_rounding"]:
            config["train.weight_rounding"] = "stochastic"
        else:
            notes.append(
                "Without stochastic_rounding, fp16 keeps float32 weights, so that small updates are not lost."
            )
        return
    if values["loss_scaling"] != 1:
        notes.append("loss_scaling has no effect here: it is for fp16.")
    if values["stochastic_rounding"]:
        notes.append("stochastic_rounding has no effect here: it is for fp16.")


def _schedule(values: Tree, translation: Translation) -> None:
    if values["lr_decay"] or values.get("lr_scheduler"):
        translation.config |= {"optim.plateau": True, "train.eval_every": "epoch"}
        translation.notes.append(
            "The rate halves when valid/loss, measured each epoch on held-back pictures, stops falling. The "
            "original follows the loss of an epoch's last micro-batch."
        )


def _pictures(values: Tree, translation: Translation) -> None:
    config, notes = translation.config, translation.notes
    if flag := next(filter(values.get, ("synthetic_data", "generated_data")), None):
        config.pop("data.train", None)
        config["data.shapes"] = _SYNTHETIC_PICTURES
        notes.append(f"{flag} is drawn shapes here, where the original's is noise.")
    elif not config.get("data.train"):
        config |= {"data.shapes": _STAND_IN_PICTURES, "eval.prompts": 8}
        notes.append(
            f"There is no input_folder, so unless data.train is set, the run takes {_STAND_IN_PICTURES} "
            "drawn pictures of shapes."
        )
    if not (config.get("image_tokenizer.source") or config.get("train.init_from")):
        notes.append(
            "The original's VQGAN is not downloaded. An image tokenizer is trained on the data first "
            "(image_tokenizer.steps), unless image_tokenizer.source names one."
        )


def _text(values: Tree, original: Original, translation: Translation) -> None:
    config, named = translation.config, values.get("bpe_path")
    size = _YOU_TOKEN_TO_ME_SIZE if named else _CLIP_SIZE
    places = [named] if named else [_CLIP_FILE, f"{_CLIP_FILE}.gz"]
    if found := next((place for place in places if os.path.isfile(original.local(place))), None):
        config["data.tokenizer"] = found
    elif named and os.path.normpath(named) != _OWN_FILE:
        config["data.tokenizer"] = named  # `run` refuses it, as it does any file that is missing
    else:
        config["data.vocab_size"] = size
        missing = f"bpe_path ({named})" if named else f"CLIP's vocabulary ({_CLIP_FILE})"
        translation.notes.append(
            f"{missing} is missing, so a BPE of {size:,} tokens is trained on the captions, unless "
            "data.tokenizer names a file."
        )
    config["eval.top_k"] = top_k_at(_THRESHOLD, size + values["text_seq_len"] + _CODES)


FLAGS = FlagTable(
    rules={
        "batch_size": Derived(whole_number),
        "gradient_accumulation": Derived(whole_number),
        "replication_factor": Derived(whole_number),
        "epochs": To("train.epochs"),
        "random_seed": To("train.seed"),
        "checkpoint_save_steps": To("train.checkpoint_every"),
        "pretrained_checkpoint": To("train.init_from", optional_text),
        "optimizer": To("optim.name", one_of({"Adam": "adam", "AdamW": "adamw"})),
        "learning_rate": To("optim.lr"),
        "weight_decay": To("optim.weight_decay"),
        "lr_decay": Derived(switch),
        "lr_scheduler": Derived(_has_plateau),
        "hidden_size": To("model.width"),
        "num_hidden_layers": To("model.layers"),
        "num_attention_heads": To("model.heads"),
        "dim_head": To("model.head_size"),
        "attn_types": To("model.attention", listed),
        "sandwich_norm": To("model.sandwich_norm", switch),
        "ff_dropout": To("model.mlp_dropout"),
        "attn_dropout": To("model.attention_dropout"),
        "text_seq_len": To("model.text_length", whole_number),
        "loss_img_weight": To("model.image_loss_weight"),
        "input_folder": To("data.train", optional_text),
        **dict.fromkeys(("synthetic_data", "generated_data"), Derived(switch)),
        "truncate_captions": To("data.truncate_captions", switch),
        "bpe_path": Derived(optional_text),
        "vqgan_model_path": To("image_tokenizer.source", optional_text),
        "fp16": Derived(switch),
        "loss_scaling": Derived(),
        "stochastic_rounding": Derived(switch),
        "enable_half_first_order_momentum": To(
            "optim.first_moment", lambda on: "fp16" if switch(on) else "fp32"
        ),
        "layers_per_ipu": To("parallel.stages", listed),
        "enable_rts": To("parallel.shard", switch),
        "wandb": Derived(switch),
        "wandb_project_name": Derived(str),
        "ipus_per_replica": NoEffect("layers_per_ipu gives the number of stages"),
        "matmul_proportion": NoEffect("it divides an IPU's own memory"),
        "embedding_serialization_factor": NoEffect("the logits are always computed in chunks"),
        "enable_half_partials": NoEffect("PyTorch chooses how a product's partial sums are kept"),
        "optimizer_state_offchip": NoEffect("it moves tensors out of an IPU's own memory"),
        "executable_cache_dir": NoEffect("it holds programs that were compiled for IPUs"),
        "profile_dir": NoEffect("it holds an IPU's profiles"),
        "compile_only": Refused(
            "nothing is compiled for IPUs; `runyard plan` starts nothing", unless=(False,)
        ),
        "batches_per_step": _ONE_UPDATE_A_STEP,
        "device_iterations": _ONE_UPDATE_A_STEP,
        "dataloader_workers": _READ_ONCE,
        "async_dataloader": _READ_ONCE,
        "byteio": _READ_ONCE,
        "embedding_ipu_id": _FIXED_PLACES,
        "cls_ipu_id": _FIXED_PLACES,
        "checkpoint_output_dir": NoEffect("each run keeps its checkpoints in its own folder"),
        "vqgan_config_path": NoEffect("the checkpoint's tensors give the VQGAN's shape"),
        "config": Refused("name configs.yml and the config before `--`, as in: configs.yml --config L16"),
        "vae_path": Refused(
            "its DiscreteVAE is not supported; use --vqgan_model_path or train a tokenizer", unless=(None, "")
        ),
    },
    defaults={
        "gradient_accumulation": 1,
        "replication_factor": 1,
        "random_seed": 42,
        "checkpoint_save_steps": 1000,
        "text_seq_len": 80,
        "loss_scaling": 1,
        **dict.fromkeys(("lr_decay", "synthetic_data", "truncate_captions"), False),
        **dict.fromkeys(("fp16", "stochastic_rounding", "wandb"), False),
    },
    config={"data.skip_bad_images": True},
    derive=_derive,
)
