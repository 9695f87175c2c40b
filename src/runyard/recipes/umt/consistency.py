"""Checks that languages, directions, data sets and weights agree. Loads without torch or numpy.

A message names each setting together with the original's flag for it, since a user wrote one or the other.
"""

from runyard.recipes.umt import directions
from runyard.recipes.umt.directions import EACH_LANGUAGE, KINDS, Direction, Kind
from runyard.recipes.umt.schedules import is_zero, weight_at, weight_points
from runyard.recipes.umt.settings import TranslationData, UMTSettings

FLAG_OF = {
    "data.langs": "langs",
    "data.mono": "mono_dataset",
    "data.parallel": "para_dataset",
    "data.back": "back_dataset",
    "data.max_length": "max_len",
    "model.width": "emb_dim",
    "model.heads": "encoder_attention_heads",
    "model.decoder_heads": "decoder_attention_heads",
    "model.share_embeddings": "share_lang_emb",
    "model.share_output": "share_output_emb",
    "model.tie_encoder_decoder": "share_encdec_emb",
    "model.tie_output": "share_decpro_emb",
    "embeddings.files": "pretrained_emb",
    "embeddings.output": "pretrained_out",
    "embeddings.freeze_encoder": "freeze_enc_emb",
    "embeddings.freeze_decoder": "freeze_dec_emb",
    "objectives.parallel.directions": "para_directions",
    "objectives.parallel.weight": "lambda_xe_para",
    "objectives.back.directions": "back_directions",
    "objectives.back.weight": "lambda_xe_back",
    "objectives.denoise.directions": "mono_directions",
    "objectives.denoise.weight": "lambda_xe_mono",
    "objectives.pivot.directions": "pivo_directions",
    "objectives.pivot.weight": "lambda_xe_otfd",
    "objectives.pivot.autoencoding_weight": "lambda_xe_otfa",
    "objectives.pivot.update_encoder": "otf_update_enc",
    "objectives.pivot.update_decoder": "otf_update_dec",
    "train.metric": "stopping_criterion",
}
_FORMS: dict[Kind, str] = {"parallel": "en-fr", "back": "en-fr", "denoise": "en", "pivot": "en-fr-en"}


def named(key: str) -> str:
    """`data.mono.en.train (--mono_dataset)`."""
    flag = FLAG_OF.get(key) or FLAG_OF.get(".".join(key.split(".")[:2]))
    return f"{key} (--{flag})" if flag else key


def check(config: UMTSettings) -> None:
    """Raises ValueError. Having no data at all is left for later, so that an example can be planned."""
    _check_sets(config.data)
    for kind in KINDS:
        names = getattr(config.objectives, kind).directions or []
        _check_names(f"objectives.{kind}.directions", names, _FORMS[kind], config.data)
    trained = directions.training_directions(config)
    _check_weights(config, trained)
    _check_model(config)
    _check_embeddings(config)
    data = config.data
    if directions.mono_sets(data, "train") or data.parallel or data.back:
        _check_data_fits(data, trained)
        _check_every_step_trains(trained)
        _check_metric(config)


def _check_names(key: str, names: list[str], form: str, data: TranslationData) -> None:
    for name in names:
        languages = name.split("-")
        if len(languages) != len(form.split("-")):
            raise ValueError(f"{named(key)} has '{name}', which is not of the form {form}")
        if unknown := [language for language in languages if language not in data.langs]:
            raise ValueError(
                f"{named(key)} has '{name}', but {named('data.langs')} is {','.join(data.langs)}, "
                f"without '{unknown[0]}'"
            )
        if len(languages) > 1 and languages[0] == languages[1]:
            raise ValueError(f"{named(key)} has '{name}', whose first two languages must differ")
        if names.count(name) > 1:
            raise ValueError(f"{named(key)} has '{name}' twice")


def _check_sets(data: TranslationData) -> None:
    _check_names("data.mono", list(data.mono), "en", data)
    _check_names("data.parallel", list(data.parallel), "en-fr", data)
    _check_names("data.back", list(data.back), "en-fr", data)
    for pair in data.parallel:
        if (mirrored := "-".join(pair.split("-")[::-1])) in data.parallel:
            raise ValueError(
                f"{named('data.parallel')} has both {pair} and {mirrored}; keep one, which is used in "
                "both directions"
            )
    if data.train and any(splits.train for splits in data.mono.values()):
        raise ValueError(f"data.train and {named('data.mono')} both give monolingual text; keep one")
    pairs = (
        sides
        for split in ("train", "valid", "test")
        for sides in directions.parallel_sets(data, split).values()
    )
    for side in (*directions.mono_sets(data, "train").values(), *(sides[0] for sides in pairs)):
        if side.is_template and (plain := [path for path in side.patterns if EACH_LANGUAGE not in path]):
            raise ValueError(
                f"{named(side.key)} is {plain[0]}, but needs {EACH_LANGUAGE} where the language goes, "
                f"as in corpus.{EACH_LANGUAGE}"
            )


def _check_weights(config: UMTSettings, trained: list[Direction]) -> None:
    for direction in trained:
        if is_zero(direction.weight):
            raise ValueError(
                f"{named(f'objectives.{direction.kind}.directions')} has {direction.written}, but "
                f"{named(direction.weight_key)} is 0; give it a weight, or leave the direction out"
            )
    used = {direction.weight_key for direction in trained}
    for kind, field in (*((kind, "weight") for kind in KINDS), ("pivot", "autoencoding_weight")):
        task, key = getattr(config.objectives, kind), f"objectives.{kind}.{field}"
        weight = getattr(task, field)
        is_chosen = task.directions is not None or field != "weight"
        if is_chosen and weight is not None and not is_zero(weight) and key not in used:
            form = "" if kind != "pivot" else " a-b-a or a-b-c" if field == "weight" else " a-b-b"
            raise ValueError(
                f"{named(key)} is {weight}, but {named(f'objectives.{kind}.directions')} has no "
                f"direction{form} for it; add one, or set the weight to 0"
            )
    if not (config.objectives.pivot.update_encoder or config.objectives.pivot.update_decoder):
        halves = (named(f"objectives.pivot.update_{half}") for half in ("encoder", "decoder"))
        raise ValueError(f"{' and '.join(halves)} are both off, so back-translation would train nothing")


def _check_data_fits(data: TranslationData, trained: list[Direction]) -> None:
    for direction in trained:
        if not directions.training_sides(data, direction):
            first, last = direction.route[0], direction.route[-1]
            key = (
                "data.back" if direction.kind == "back" else "data.mono" if first == last else "data.parallel"
            )
            raise ValueError(
                f"{named(f'objectives.{direction.kind}.directions')} has {direction.written}, but "
                f"{named(key)} has no training data for {first if first == last else f'{first}-{last}'}"
            )
    used = {side for direction in trained for side in directions.training_sides(data, direction)}
    sets: list[tuple[directions.Side, tuple[Kind, ...]]] = [
        *((side, ("denoise", "pivot")) for side in directions.mono_sets(data, "train").values()),
        *((sides[0], ("parallel", "pivot")) for sides in directions.parallel_sets(data, "train").values()),
        *((sides[0], ("back",)) for sides in directions.back_sets(data).values()),
    ]
    for side, kinds in sets:
        if side not in used:
            users = " or ".join(named(f"objectives.{kind}.directions") for kind in kinds)
            raise ValueError(
                f"{named(side.key)} has text in {side.language} that nothing in {users} trains on"
            )


def _check_every_step_trains(trained: list[Direction]) -> None:
    if not trained:
        keys = ", ".join(named(f"objectives.{kind}.directions") for kind in KINDS)
        raise ValueError(f"there is nothing to train: none of {keys} has a direction with training data")
    for step in sorted({step for direction in trained for step, _ in weight_points(direction.weight)}):
        if not any(weight_at(direction.weight, step) for direction in trained):
            keys = " and ".join(dict.fromkeys(named(direction.weight_key) for direction in trained))
            raise ValueError(f"nothing would be trained at step {step}, where {keys} come to 0")


def _check_metric(config: UMTSettings) -> None:
    train, known = config.train, directions.metric_names(config)
    if train.metric is not None and train.metric not in known:
        raise ValueError(
            f"{named('train.metric')} is {train.metric}, which the validation sets of data.valid and "
            f"{named('data.parallel')} do not give. They give {', '.join(known)}. "
            "Add translated text as data.valid=valid.XX, or choose one of those"
        )
    if train.patience is not None and not directions.evaluation_routes(config, "valid"):
        raise ValueError("train.patience needs something to evaluate; add data.valid")


def _check_model(config: UMTSettings) -> None:
    model = config.model
    for key, heads in (("model.heads", model.heads), ("model.decoder_heads", model.decoder_heads)):
        if heads and model.width % heads:
            raise ValueError(
                f"{named('model.width')}, {model.width}, is not a multiple of {named(key)}, {heads}"
            )
    for half, private, layers in (
        ("encoder", model.private_encoder_layers, model.layers),
        ("decoder", model.private_decoder_layers, model.decoder_layers or model.layers),
    ):
        if private > layers:
            raise ValueError(f"model.private_{half}_layers is {private}, but the {half} has only {layers}")
    if model.share_output and not model.share_embeddings:
        raise ValueError(f"{named('model.share_output')} needs {named('model.share_embeddings')}")


def _check_embeddings(config: UMTSettings) -> None:
    embeddings, model, files = config.embeddings, config.model, named("embeddings.files")
    if embeddings.files and embeddings.method is not None:
        raise ValueError(
            f"{files} and embeddings.method={embeddings.method} cannot be used together; keep one"
        )
    if len(embeddings.files) > 1 and model.share_embeddings:
        raise ValueError(
            f"{files} has several files, but {named('model.share_embeddings')} gives all languages one "
            "embedding table; name one file"
        )
    if len(embeddings.files) not in (0, 1, len(config.data.langs)):
        raise ValueError(f"{files} needs one file, or one for each of {named('data.langs')}")
    if model.tie_encoder_decoder and embeddings.freeze_encoder != embeddings.freeze_decoder:
        raise ValueError(
            f"{named('model.tie_encoder_decoder')} gives the encoder and decoder one embedding table, so "
            f"{named('embeddings.freeze_encoder')} "
            f"and {named('embeddings.freeze_decoder')} must agree"
        )
    if embeddings.are_random and config.objectives.pivot.word_by_word_steps:
        raise ValueError(
            "objectives.pivot.word_by_word_steps needs cross-lingual embeddings; "
            "set it to 0, or leave out embeddings.method=random"
        )
