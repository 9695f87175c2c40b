"""Every flag of each original program is honoured, listed, or refused with a reason."""

import pytest
from recipes import original_flags
from recipes.umt.toy import README

from runyard.base.errors import UserError
from runyard.plan.planner import Invocation, make_plan
from runyard.plan.translate import translator_of
from runyard.spec.flag_table import Original
from runyard.spec.values import flatten

LEAST = {
    "gpt2": ["--dataset", "text.txt"],
    "optimus": ["--do_train", "--train_data_file", "text.txt"],
    "umt": README,
    "dalle": ["--batch-size", "2"],
    "vilbert": ["train", "config.json"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model": {"model_name": "bert-base-uncased"}}')
    monkeypatch.chdir(tmp_path)


def planned(recipe, flags="", typed=""):
    words = ["allennlp" if recipe == "vilbert" else "main.py", *LEAST[recipe], *flags.split()]
    plan = make_plan(Invocation(command=words, overrides=typed.split(), recipe=recipe), None)
    return flatten(plan.jobs[0].config), "\n".join(plan.notes), "\n".join(plan.missing)


@pytest.mark.parametrize("recipe", LEAST)
def test_no_flag_is_unknown_or_ignored_in_silence(recipe, monkeypatch):
    monkeypatch.setattr("runyard.recipes.vilbert.flags.read_settings", lambda *_: {})

    def outcome(*flags):
        try:
            return repr(translator_of(recipe)(Original(flags=[*LEAST[recipe], *flags])))
        except UserError as error:
            return str(error)

    without, unknown, silent = outcome(), [], []
    assert without.startswith("Translation") and "does not know" in outcome("--made_up")
    for name in getattr(original_flags, recipe.upper()):
        outcomes = {outcome(f"--{name}", value) for value in ("7", "true", "false")}
        unknown += [name] if any("does not know" in text for text in outcomes) else []
        silent += [name] if outcomes == {without} and f"--{name} " not in without else []
    assert (unknown, silent) == ([], [])


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("optimus", "--use_pretrained_model --use_pretrained_vae --checkpoint_dir c --gloabl_step_eval 9"),
        ("optimus", "--do_train false --do_eval --eval_data_file v --gloabl_step_eval 9"),
        ("umt", "--exp_id abc --eval_only true"),
    ],
)
def test_flags_that_load_a_checkpoint_never_get_fresh_weights(recipe, flags):
    assert "train.init_from=RUN" in planned(recipe, flags)[2]
    config, _, missing = planned(recipe, flags, "train.init_from=7")
    assert config["train.init_from"] == "7" and not missing


def test_run_refuses_to_evaluate_a_model_that_was_never_trained(runyard):
    runyard.write("text.txt", "a dog runs .\n")
    flags = ("--do_eval", "--eval_data_file", "text.txt")
    assert "train.init_from=RUN" in runyard.refuses("run", "--recipe", "optimus", "--", *flags)


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        ("optimus", "--fp16 --fp16_opt_level O0", {"train.precision": "fp32"}),
        ("optimus", "--fp16 --fp16_opt_level O2 --local_rank 0 --cache_dir c", {"train.precision": "fp16"}),
        ("optimus", "--decoder_tokenizer_name gpt2", {"model.decoder": "gpt2"}),
        ("optimus", "--evaluate_during_training --eval_data_file /v", {"data.valid": "/v"}),
        ("gpt2", "--master grpc://tpu", {"train.device": "xla"}),
        ("umt", "--seed 5", {"train.seed": 5}),
        ("dalle", "--lr-scheduler constant --generated-data", {"optim.plateau": False, "data.shapes": 60000}),
        (
            "dalle",
            "--input-folder null --pretrained-checkpoint=",
            {"data.train": None, "train.init_from": None},
        ),
        ("dalle", "--bpe-path /mistyped.model", {"data.tokenizer": "/mistyped.model"}),
        ("vilbert", "--trainer.use_amp false", {"train.precision": "fp32"}),
        ("vilbert", "--trainer.cuda_device -1", {"train.device": "cpu"}),
        ("vilbert", "--distributed.num_nodes 2", {"train.batch_size": 128}),
        ("vilbert", "--trainer.optimizer.type adamw", {"optim.lr": 1e-3}),
        ("vilbert", "--trainer.optimizer.type huggingface_adamw", {"optim.lr": 1e-5}),
        ("vilbert", "--trainer.learning_rate_scheduler.type linear_with_warmup", {"optim.warmup_steps": 100}),
    ],
)
def test_flags_that_change_the_result_are_honoured(recipe, flags, expected):
    config, _, _ = planned(recipe, flags)
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("recipe", "flags", "reason"),
    [
        ("optimus", "--fp16 --fp16_opt_level O3", "keeps float32 weights"),
        ("optimus", "--encoder_tokenizer_name bert-base-uncased", "are read from the model"),
        ("optimus", "--use_random_weight", "model.encoder=null"),
        ("umt", "--lstm_proj true", "LSTM models are not implemented"),
        ("dalle", "--lr-scheduler multi_step", "that schedule is not implemented"),
        ("vilbert", "--model.ignore_image true", "eval.shuffle_images"),
    ],
)
def test_what_the_recipe_lacks_is_refused_with_the_reason(recipe, flags, reason):
    with pytest.raises(UserError, match=reason):
        planned(recipe, flags)


@pytest.mark.parametrize("flag", ["--otf_sync_params_every", "--seed -1"])
def test_what_changes_the_originals_result_is_not_said_to_have_no_effect(flag):
    assert f"{flag} is not followed, so results can differ" in planned("umt", "--seed -1")[1]


def test_another_program_of_optimus_is_not_taken_for_the_recipes():
    with pytest.raises(UserError, match=r"run_lm_ae_pretraining\.py trains in another way"):
        translator_of("optimus")(Original("examples/big_ae/run_lm_ae_pretraining.py", ["--do_train"]))


@pytest.mark.parametrize(
    ("recipe", "typed", "key", "name"),
    [
        ("optimus", "model.layers=2", "model.encoder", None),
        ("optimus", "model.layers=12", "model.decoder", "gpt2"),
        ("vilbert", "model.width=32", "model.text", None),
        ("vilbert", "model.layers=2", "model.text", "bert-base-uncased"),
    ],
)
def test_the_config_names_starting_weights_only_if_they_are_used(recipe, typed, key, name):
    config, notes, _ = planned(recipe, typed=typed)
    assert config[key] == name and ("starts from scratch" in notes) == (name is None)


def test_a_launchers_nodes_count_towards_the_batch(tmp_path):
    (tmp_path / "go.sh").write_text("torchrun --nnodes 2 --nproc_per_node 4 train.py --do_train\n")
    job = make_plan(Invocation("go.sh", recipe="optimus"), None).jobs[0]
    assert (job.config["train"]["batch_size"], job.resources.nodes) == (32, 1)


@pytest.mark.parametrize(
    "counts",
    [
        "--nproc_per_node gpu",
        "--nproc-per-node=$(nvidia-smi -L | wc -l)",
        "--nproc_per_node $UNSET_COUNT --standalone",
        "--nproc_per_node 4 --nnodes $(wc -l < hosts)",
    ],
)
def test_a_launchers_count_that_is_no_number_is_not_taken_for_one(tmp_path, counts):
    (tmp_path / "go.sh").write_text(f"torchrun {counts} train.py --do_train\n")
    with pytest.raises(UserError, match=r"go.sh:1: --n\S+ is not a number"):
        make_plan(Invocation("go.sh", recipe="optimus"), None)
