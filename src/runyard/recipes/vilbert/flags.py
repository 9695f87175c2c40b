"""The keys of AllenNLP's config for ViLBERT, from CONFIG and OVERRIDES. Loads without torch."""

import dataclasses
import posixpath
import re
from typing import Any

from runyard.base.errors import UserError
from runyard.base.storage import shown
from runyard.data.order import derive_seed
from runyard.recipes.vilbert.allennlp import read_settings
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
    one_of,
    switch,
    whole_number,
)
from runyard.spec.flag_words import split_flags
from runyard.spec.values import Tree, flatten

_SEEDS = {"random_seed": 13370, "numpy_seed": 1337, "pytorch_seed": 133}  # AllenNLP's defaults
_METRICS = {f"+{name}": name for name in ("fscore", "vqa_score", "precision", "recall")} | {"-loss": "loss"}
_SPLIT_NAME = re.compile(r"balanced_real_\w+(\[.*\])?")
_VECTORS = re.compile(r"bias|(LayerNorm|layer_norm)\\?\.weight")
_TOKENIZERS = ("dataset_reader.tokenizer", "dataset_reader.token_indexers.tokens")

_OWN_FOLDER = NoEffect("each run has its own folder")
_OWN_CACHE = Replaced("AllenNLP's cache holds pickles, so regions are computed once into runyard's")
_OWN_REGIONS = Replaced("data.regions chooses how pictures become regions, by default with DETR")
_NO_WORKERS = NoEffect("train.data_workers starts loading processes where they help")
_OWN_PROCESSES = NoEffect("runyard starts the processes, and gives each its share")
_OWN_CHECKPOINTS = NoEffect(
    "train.checkpoint_every and train.keep_checkpoints say which checkpoints there are"
)
_NO_SPECIAL_ANSWERS = NoEffect("the answers have no entries for padding or unknowns")
_NO_CALLBACKS = Refused("the recipe runs none of AllenNLP's code", unless=([],))
_ONE_VOCABULARY = Refused("the answers are those of data.answers, or the training data's commonest")
_WHOLE_QUESTIONS = Refused("questions are tokenized as the BERT's own files say, and cut at its context")
_BERT_BASE, _BERT_BASE_SIZE = "bert-base-uncased", {"layers": 12, "width": 768, "heads": 12}


def _is(*names: str) -> Rule:
    return Derived(one_of({name: name for name in names}))


def _number(value: Any) -> float:
    if type(value) not in (int, float):
        raise ValueError("it takes a number")
    return value


def _paths(value: Any) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise ValueError("it takes a split's name or a path, or a list of them")
    return paths


def _mapping(value: Any) -> Tree:
    return flatten(dict(value or {}))


def _betas(value: Any) -> Tree:
    first, second = value
    return {"optim.beta1": first, "optim.beta2": second}


def _groups(value: Any) -> list[tuple[list[str], Tree]]:
    groups = [(patterns, settings) for patterns, settings in value]
    for patterns, settings in groups:
        if not (isinstance(patterns, list) and isinstance(settings, dict)):
            raise ValueError("each group is a list of patterns and an object")
        spares_vectors = settings == {"weight_decay": 0} and all(map(_VECTORS.fullmatch, patterns))
        if settings.keys() - {"lr"} and not spares_vectors:
            raise ValueError("a group may set lr, or a weight_decay of 0 for biases and LayerNorm")
        _number(settings.get("lr", 0))
    return groups


def _derive(values: Tree, original: Original, translation: Translation) -> None:
    _derive_data(values, original, translation)
    _derive_answers(values, translation)
    _derive_rates(values, translation)
    _derive_text(original, translation)
    if values.get("trainer.cuda_device") == -1:
        translation.config["train.device"] = "cpu"
    elif "trainer.cuda_device" in values:
        translation.notes.append(
            "trainer.cuda_device has no effect here: the run takes the GPU it is granted."
        )
    translation.set_batch(
        values["data_loader.batch_size"],
        devices=values["distributed.cuda_devices"] * values["distributed.num_nodes"],
        accumulation=values["trainer.num_gradient_accumulation_steps"],
    )
    seeds = [values[name] for name in _SEEDS]
    translation.config["train.seed"] = seeds[0] if len(set(seeds)) == 1 else derive_seed(*seeds) % 2**31
    if len(set(seeds)) > 1:
        translation.notes.append(f"{', '.join(_SEEDS)} differ, so train.seed is a hash of the three.")
    for name in (f"{tokenizer}.model_name" for tokenizer in _TOKENIZERS):
        if name in values and values[name] != values.get("model.model_name"):
            translation.notes.append(Replaced("the tokenizer is model.model_name's").note(name))


def _derive_text(original: Original, translation: Translation) -> None:
    """A size that is typed replaces the config's BERT, unless that has the size or only more layers."""
    if translation.config.get("model.text") != _BERT_BASE or "model.text" in original.typed:
        return
    size = {
        key: original.typed.get(f"model.text_{key}") or original.typed.get(f"model.{key}") or usual
        for key, usual in _BERT_BASE_SIZE.items()
    }
    if size["layers"] in range(_BERT_BASE_SIZE["layers"]):
        size["layers"] = _BERT_BASE_SIZE["layers"]
    if size != _BERT_BASE_SIZE:
        translation.config["model.text"] = None
        translation.notes.append(
            f"The size that you gave replaces {_BERT_BASE}: the text stream starts from scratch."
        )


def _derive_data(values: Tree, original: Original, translation: Translation) -> None:
    folder = values.get("dataset_reader.image_dir")
    validation = values.get("validation_dataset_reader", {})
    if folders := list(dict.fromkeys(filter(None, [folder, validation.get("image_dir")]))):
        translation.config["data.images"] = folders[0] if len(folders) == 1 else folders
    # The original downloads a split's questions. Here they are looked for beside the folder of images.
    beside = posixpath.dirname((folder or "").rstrip("/"))
    for name, key in (("train", "data.train"), ("validation", "data.valid"), ("test", "data.test")):
        if paths := values.get(f"{name}_data_path"):
            places = [posixpath.join(beside, path) if _SPLIT_NAME.fullmatch(path) else path for path in paths]
            translation.config[key] = places[0] if len(places) == 1 else places
    if "data.test" in translation.config and not values.get("evaluate_on_test"):
        del translation.config["data.test"]
        translation.notes.append("test_data_path has no effect without evaluate_on_test.")
    training = _mapping(original.settings.get("dataset_reader"))
    if validation and validation.get("max_instances") != values.get("dataset_reader.max_instances"):
        raise UserError(
            "max_instances cannot be honoured for one reader alone. Give dataset_reader and "
            "validation_dataset_reader the same, or end one split's path in a slice such as [:1000]."
        )
    if validation.get("multiple_answers_per_question") is False:
        raise UserError(
            "validation_dataset_reader.multiple_answers_per_question cannot be honoured: validation scores "
            "against every person's answer."
        )
    one_reader = Replaced("one reader serves all splits, and validation skips no question")
    translation.notes += [
        one_reader.note(f"validation_dataset_reader.{key}")
        for key, value in validation.items()
        if key not in ("image_dir", "max_instances", "multiple_answers_per_question")
        and (value != training.get(key) or key.startswith("answer_vocab"))
    ]


def _derive_answers(values: Tree, translation: Translation) -> None:
    readers = values.get("dataset_reader.answer_vocab", {})
    translation.config["data.skip_unanswerable"] = bool(readers)
    translation.notes += [
        Replaced("the answers are those of `vocabulary`").note(f"dataset_reader.answer_vocab.{key}")
        for key, value in readers.items()
        if value != values.get(f"vocabulary.{key}")
    ]


def _derive_rates(values: Tree, translation: Translation) -> None:
    config, groups = translation.config, []
    rate = config.setdefault("optim.lr", 1e-5 if config.get("optim.epsilon_style") == "tensorflow" else 1e-3)
    if "trainer.learning_rate_scheduler.type" in values:
        config.setdefault("optim.warmup_steps", 100)
    config |= values.get("trainer.optimizer.betas", {})
    if config.get("optim.epsilon_style") == "pytorch":  # `adamw` decays by default, `huggingface_adamw` not
        config.setdefault("optim.weight_decay", 0.01)
    for patterns, settings in values.get("trainer.optimizer.parameter_groups", []):
        if "weight_decay" in settings:
            config["optim.decay_vectors"] = False
        elif settings.get("lr", rate) != rate:
            if not rate:
                raise UserError("a group's rate is a multiple of trainer.optimizer.lr, which cannot be 0.")
            groups.append({"patterns": patterns, "lr_multiple": float(f"{settings['lr'] / rate:.12g}")})
    config["optim.groups"] = groups
    translation.sources["optim.groups"] = "trainer.optimizer.parameter_groups"
    if per_epoch := values.get("trainer.learning_rate_scheduler.num_steps_per_epoch"):
        config["optim.schedule_steps"] = per_epoch * values["trainer.num_epochs"] or None


def _under(prefix: str, rules: dict[str, Rule]) -> dict[str, Rule]:
    return {f"{prefix}.{name}": rule for name, rule in rules.items()}


_TOKENIZER: dict[str, Rule] = {
    "type": _is("pretrained_transformer"),
    "model_name": Derived(),
    **dict.fromkeys(("max_length", "tokenizer_kwargs"), _WHOLE_QUESTIONS),
    "add_special_tokens": Refused("the text stream is pooled from [CLS]", unless=(True,)),
    "stride": NoEffect("a question is never split into windows"),
    "namespace": NoEffect("word pieces keep the BERT's own ids"),
}
_READER: dict[str, Rule] = {
    "type": _is("vqav2"),
    "image_dir": Derived(posixpath.normpath),
    "answer_vocab": Derived(_mapping),
    "max_instances": To("data.max_questions"),
    "multiple_answers_per_question": To("data.all_answers", switch),
    "run_image_feature_extraction": Refused(
        "the model needs the pictures. Answers are counted by each run, with no pass of their own", (True,)
    ),
    "feature_cache_dir": _OWN_CACHE,
    "feature_cache_read_only": NoEffect("nothing is written beside the data"),
    **dict.fromkeys(("image_loader", "image_featurizer", "region_detector"), _OWN_REGIONS),
    "image_processing_batch_size": NoEffect("pictures go through the detector one at a time"),
    "cuda_device": NoEffect("train.device chooses where regions are computed"),
    **dict.fromkeys(("manual_distributed_sharding", "manual_multi_process_sharding"), _OWN_PROCESSES),
}
_MODEL: dict[str, Rule] = {
    "type": _is("vqa_vilbert_from_huggingface"),
    "model_name": To("model.text", str),
    "image_feature_dim": NoEffect("the width follows from the regions"),
    "image_num_hidden_layers": To("model.image_layers"),
    "image_hidden_size": To("model.image_width"),
    "image_num_attention_heads": To("model.image_heads"),
    "image_intermediate_size": To("model.image_mlp_width"),
    "image_hidden_dropout": To("model.image_dropout"),
    "image_attention_dropout": To("model.image_attention_dropout"),
    "combined_hidden_size": To("model.coattention_width"),
    "combined_num_attention_heads": To("model.coattention_heads"),
    "text_biattention_id": To("model.text_coattention"),
    "image_biattention_id": To("model.image_coattention"),
    "text_fixed_layer": To("model.frozen_text_layers"),
    "image_fixed_layer": To("model.frozen_image_layers"),
    "pooled_output_dim": To("model.pooled_width"),
    "pooled_dropout": To("model.pooled_dropout"),
    "fusion_method": To("model.fusion"),
    "ignore_text": Refused("the model always reads the question", unless=(False,)),
    "ignore_image": Refused("eval.shuffle_images=true measures what the pictures add", unless=(False,)),
}
_TRAINER: dict[str, Rule] = {
    "optimizer.type": To(
        "optim.epsilon_style", one_of({"huggingface_adamw": "tensorflow", "adamw": "pytorch"})
    ),
    "optimizer.lr": To("optim.lr", _number),
    "optimizer.eps": To("optim.epsilon"),
    "optimizer.betas": Derived(_betas),
    "optimizer.weight_decay": To("optim.weight_decay"),
    "optimizer.correct_bias": Refused("Adam always corrects its moments' bias here", unless=(True,)),
    "optimizer.parameter_groups": Derived(_groups),
    "learning_rate_scheduler.type": To("optim.schedule", one_of({"linear_with_warmup": "linear"})),
    "learning_rate_scheduler.warmup_steps": To("optim.warmup_steps"),
    "learning_rate_scheduler.num_steps_per_epoch": Derived(whole_number),
    "num_epochs": To("train.epochs", whole_number),
    "num_gradient_accumulation_steps": Derived(),
    "validation_metric": To("eval.metric", one_of(_METRICS)),
    "patience": To("train.patience"),
    "grad_norm": To("optim.clip"),
    "grad_clipping": Refused("gradients are clipped by their norm, with grad_norm"),
    "use_amp": To("train.precision", lambda on: "fp16" if switch(on) else "fp32"),
    "cuda_device": Derived(whole_number),
    "optimizer.amsgrad": Refused("AMSGrad is not implemented", unless=(False,)),
    "learning_rate_scheduler.last_epoch": Refused("the schedule starts with the run", unless=(-1,)),
    "no_grad": Refused("model.frozen_text_layers and model.frozen_image_layers freeze layers", unless=([],)),
    "momentum_scheduler": Refused("Adam's betas stay as they are set"),
    "moving_average": Refused("the recipe keeps no average of the weights"),
    **{f"{kind}_callbacks": _NO_CALLBACKS for kind in ("batch", "epoch", "end", "trainer")},
    "checkpointer.keep_serialized_model_every_num_seconds": _OWN_CHECKPOINTS,
    "checkpointer.model_save_interval": _OWN_CHECKPOINTS,
    "checkpointer.num_serialized_models_to_keep": To("train.keep_checkpoints"),
    "tensorboard_writer": NoEffect("metrics are always recorded, every train.log_every steps"),
}

_TABLE = FlagTable(
    rules={
        **_under("dataset_reader", _READER),
        **_under(_TOKENIZERS[0], _TOKENIZER),
        **_under(_TOKENIZERS[1], _TOKENIZER),
        **_under("model", _MODEL),
        **_under("trainer", _TRAINER),
        **dict.fromkeys(_SEEDS, Derived(whole_number)),
        **dict.fromkeys(("train_data_path", "validation_data_path", "test_data_path"), Derived(_paths)),
        "evaluate_on_test": Derived(switch),
        "validation_dataset_reader": Derived(_mapping),
        "vocabulary.type": _is("from_files", "from_instances"),
        "vocabulary.directory": To("data.answers", str),
        "vocabulary.min_count.answers": To("data.min_answer_count"),
        "data_loader.batch_size": Derived(),
        "data_loader.shuffle": To("data.shuffle", switch),
        "data_loader.max_instances_in_memory": Replaced("all of the questions are shuffled together"),
        "data_loader.num_workers": _NO_WORKERS,
        "data_loader.start_method": _NO_WORKERS,
        "data_loader.drop_last": Refused("no question is dropped from an epoch", unless=(False,)),
        "data_loader.batch_sampler": Refused("a batch follows from the seed and the step"),
        "data_loader.batches_per_epoch": Refused("an epoch is the whole data; train.steps sets a length"),
        "validation_data_loader": Replaced(
            "evaluation takes every question, in the training's micro-batches"
        ),
        "vocabulary.max_vocab_size": _ONE_VOCABULARY,
        "vocabulary.tokens_to_add": _ONE_VOCABULARY,
        "vocabulary.pretrained_files": _ONE_VOCABULARY,
        "vocabulary.min_pretrained_embeddings": _ONE_VOCABULARY,
        "vocabulary.only_include_pretrained_words": Refused(_ONE_VOCABULARY.reason, unless=(False,)),
        "datasets_for_vocab_creation": Refused(_ONE_VOCABULARY.reason, unless=(["train"],)),
        **_under(
            "vocabulary",
            dict.fromkeys(("non_padded_namespaces", "padding_token", "oov_token"), _NO_SPECIAL_ANSWERS),
        ),
        "batch_weight_key": Refused("every question weighs the same in an evaluation", unless=("",)),
        "include_in_archive": NoEffect("the run's folder keeps all of its files"),
        "distributed.cuda_devices": Derived(len),
        "distributed.num_nodes": Derived(whole_number),
        **dict.fromkeys(
            ("distributed.master_address", "distributed.master_port", "node_rank"), _OWN_PROCESSES
        ),
        **dict.fromkeys(("f", "force"), _OWN_FOLDER),
        **dict.fromkeys(("r", "recover"), Refused("`runyard resume RUN` continues a run", unless=(False,))),
        "dry_run": Refused("`runyard plan` shows a job and starts nothing", unless=(False,)),
        "include_package": Refused(_NO_CALLBACKS.reason),
        "s": _OWN_FOLDER,
        "serialization_dir": _OWN_FOLDER,
        "file_friendly_logging": NoEffect("the log is always plain lines"),
    },
    defaults={
        **_SEEDS,
        "model.fusion_method": "sum",
        "data_loader.shuffle": False,
        "data_loader.batch_size": 64,
        "distributed.cuda_devices": [0],
        "distributed.num_nodes": 1,
        "trainer.num_epochs": 20,
        "trainer.num_gradient_accumulation_steps": 1,
        "trainer.validation_metric": "-loss",
    },
    config={
        "optim.clip": None,
        "optim.decay_vectors": True,
        "optim.first_update": 1,
        "train.eval_every": "epoch",
    },
    derive=_derive,
)


def _translate(original: Original) -> Translation:
    """Takes CONFIG and OVERRIDES from the variables, or from the words of `allennlp train`."""
    place, overrides = original.env.get("CONFIG"), original.env.get("OVERRIDES", "")
    words, others = list(original.flags), []
    if words[:1] == ["train"] and words[1:] and not words[1].startswith("-"):
        place, words = words[1], words[2:]
    for flag in split_flags(words):
        if flag.name in ("o", "overrides"):
            overrides = " ".join(flag.values)
        else:
            others += [flag.written, *flag.values]
    if not place:
        raise UserError("CONFIG is not set. Add env.CONFIG=FILE, with AllenNLP's Jsonnet config.")
    if (settings := read_settings(place, overrides, original)) is None:
        note = (
            f"`plan` does not fetch {shown(place)}, so it shows only the recipe's defaults, without the "
            "config's data. env.CONFIG=FILE shows the settings of a copy."
        )
        return Translation(notes=[note])
    settings = {**settings, **original.settings}
    translation = _TABLE(dataclasses.replace(original, flags=others, settings=_without_nulls(settings)))
    if original.env.get("PIP_EXTRAS"):
        translation.notes.append("PIP_EXTRAS has no effect here: nothing is installed.")
    return translation


def _without_nulls(settings: Tree) -> Tree:
    """To AllenNLP, a null section or setting is one that was not given."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None
    }


FLAGS = _translate
