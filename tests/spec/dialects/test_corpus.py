"""Real files from public repositories. They are planned, and never run."""

import csv
import itertools
import shlex

import pytest

from runyard.base.errors import UserError

CAUSES = {
    "amlt_configX.yaml": (":37:", "needs quotes"),
    "distill__launch.yaml": (":56:", "jobs is empty and there is no `search`"),
    "inf_kernels_imgnet.yaml": (":35:", "{args.epochs} is not a parameter"),
    "config_sweep.yaml": (":5:", "parameters is empty"),
}


@pytest.fixture
def corpus(plan, shared):
    def planned(ending, *overrides, **options):
        [path] = (shared / "formats/corpus").glob(f"*/*{ending}")
        return plan(path, *overrides, **options)

    return planned


@pytest.mark.parametrize("dialect", ["amulet", "beaker", "graphcore", "wandb"])
def test_every_file_plans_to_its_expected_jobs_or_is_refused_with_the_cause(plan, shared, dialect):
    folder = shared / "formats/corpus"
    rows = csv.DictReader((folder / "MANIFEST.tsv").read_text().splitlines(), delimiter="\t")
    rows = [row for row in rows if row["format"] == dialect]
    assert len(rows) >= 7
    for row in rows:
        path, expected = folder / row["file"], row["expected_jobs"]
        if expected == "error":
            [cause] = [cause for ending, cause in CAUSES.items() if path.name.endswith(ending)]
            assert all(part in plan.refuses(path) for part in cause), path
            continue
        planned = plan(path)
        assert planned.plan.groups[0].blueprint.draft.dialect == dialect
        assert "is unknown" not in planned.notes, path
        assert ("--max-trials" in planned.missing) == (expected == "open"), path
        if expected != "open":
            assert len(planned.plan.jobs) == int(expected), path
        if expected == "open" or int(expected) > 200:
            planned = plan(path, max_trials=7)
            assert len(planned.jobs) == 7
        plan.keeps_in_native_form(planned)


def test_philly_original(runyard, shared):
    jobs = runyard.json("plan", shared / "formats/originals/train_vae_snli.yaml")
    grid = [(beta, kl) for beta in ("0.25", "1.0") for kl in ("0.01", "0.05", "0.25", "0.5", "1")]
    assert len(jobs) == len(grid)
    for job, (beta, kl) in zip(jobs, grid, strict=True):
        assert (
            job["name"] == f"exp_train_vae_snli_b10_beta_{float(beta):.2f}_d_{float(kl):.2f}_r0_0.50_ra_0.25"
        )
        assert job["resources"]["gpus"] == 4
        *setup, training = job["command"].splitlines()
        assert setup[:2] == ["set -e", "pip install --user --editable ."]
        assert training.startswith("python examples/big_ae/run_lm_vae_training.py --use_philly ")
        assert f" --beta {beta} --dim_target_kl {kl} --ratio_zero 0.5 --ratio_increase 0.25 " in training
        assert f"--output_dir ../output/philly_vae_snli_epoch20_b{beta}_d{kl}_r00.5_ra0.25 " in training
        assert "--per_gpu_train_batch_size 10 " in training


@pytest.mark.slow
def test_graphcore_original(runyard, shared):
    path = shared / "formats/originals/configs.yml"
    jobs = runyard.json("plan", path)
    assert [(job["name"], job["description"].split()[2]) for job in jobs] == [
        ("L16_CLIP_vocab", "15"),
        ("L16", "24"),
        ("unit_test", "2"),
    ]
    config = jobs[1]["config"]
    assert (config["learning_rate"], config["text_seq_len"], config["layers_per_ipu"]) == (
        3e-4,
        80,
        [0, 6, 6, 4],
    )
    assert "--recipe dalle" in runyard.refuses("run", path, "--config", "L16")


@pytest.mark.slow
def test_beaker_original(runyard, shared):
    path = shared / "formats/originals/beaker.yml"
    [job] = runyard.json("plan", path)
    assert job["env"].pop("CONFIG").endswith("/vilbert_vqa_from_huggingface.jsonnet")
    assert job["env"] == {
        "OVERRIDES": '{"random_seed":4,"numpy_seed":4,"pytorch_seed":4}',
        "BEAKER_FEATURE_SHARED_MEMORY_OVERRIDE": "true",
    }
    assert job["mounts"] == {"/data/vqa": {"dataset": "ds_zbkh08o8ujxu"}, "/output": {"output": True}}
    assert (job["name"], job["command"], job["resources"]["gpus"]) == ("train", None, 1)
    said = runyard("plan", path).stderr
    assert "No effect here: tasks.context.cluster" in said and "--mount /data/vqa=LOCAL" in said
    assert "--recipe vilbert" in runyard.refuses("run", path)


@pytest.mark.parametrize("name", ["beaker.yml", "configs.yml", "train_vae_snli.yaml"])
def test_pasted_files_plan_like_their_originals(plan, shared, name):
    pasted, original = plan(shared / f"formats/pasted/{name}.txt"), plan(shared / "formats/originals" / name)
    jobs = pasted.jobs
    if name == "beaker.yml":
        jobs[0]["env"]["CONFIG"] = jobs[0]["env"]["CONFIG"].replace("luolix.top", "githubusercontent.com")
    assert jobs == original.jobs
    assert "skipped lines 1 to" in pasted.notes and "indentation was lost" in pasted.notes


def test_flattened_files_are_rebuilt_rightly_or_refused(plan, shared):
    rebuilt = 0
    for path in sorted((shared / "formats/corpus").glob("*/*")):
        if path.name.endswith(tuple(CAUSES)):
            continue
        limit = {"max_trials": 3} if path.parent.name == "wandb" else {}
        expected = plan(path.read_bytes(), **limit).jobs
        try:
            jobs = plan(b"\n".join(line.strip() for line in path.read_bytes().splitlines()), **limit).jobs
        except UserError as error:
            assert "lost its indentation" in str(error), path
            continue
        for job in (*jobs, *expected):  # a block's own indentation is gone for good
            job["command"] = job["command"].split() if isinstance(job["command"], str) else job["command"]
        assert jobs == expected, path
        rebuilt += 1
    assert rebuilt >= 40


def test_submission_record(corpus):
    planned = corpus("Optimus__philly.yaml")
    assert planned.each("name")[:2] == ["vq_vae_wiki2_beta_4_b_1.00_abcg", "vq_vae_wiki2_beta_4_b_0.50_abch"]
    job = planned.jobs[1]
    assert "--use_philly --beta 0.5 --per_gpu_train_batch_size 4 " in job["command"]
    assert list(job["mounts"]) == ["/mnt/_default", "/mnt/_output"]
    assert job["env"]["AMLT_EXPERIMENT_NAME"] == "vae_wiki2_beta"


def test_env_defaults_reach_the_sku_the_name_and_the_command(corpus, monkeypatch):
    monkeypatch.setenv("num_cpus", "4")
    job = corpus("climate_convert_npz_to_npy.yaml").job
    assert job["name"].startswith("climate_convert_npz_to_npy_/mnt/data/1.40625_yearly_np/train_")
    assert [job["resources"][key] for key in ("nodes", "gpus", "cpus")] == [1, 0, 4]
    assert job["command"].splitlines()[3] == "python src/system_monitor.py --watch_every_n_seconds 1 &"
    assert job["command"].endswith("--outdir /mnt/data_out/1.40625_yearly_np/pretrain/train --use pretrain")
    assert job["env"]["AZUREML_COMPUTE_USE_COMMON_RUNTIME"] == "True"


def test_two_nodes_with_the_submitters_variables(corpus, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "made-up-0123456789")
    monkeypatch.delenv("WANDB_BASE_URL", raising=False)
    planned = corpus("torch_run_32B_h100.yaml")
    job = planned.job
    assert (job["resources"]["nodes"], job["resources"]["gpus"]) == (2, 8)
    assert "--nnodes 2 \\\n  --nproc_per_node 8 \\" in job["command"]
    assert "--rdzv_endpoint $MASTER_ADDR:$MASTER_PORT" in job["command"]
    assert (job["env"]["WANDB_API_KEY"], job["env"]["NODE_RANK"]) == (
        "<secret:WANDB_API_KEY>",
        "<run:node_rank>",
    )
    assert "the variable WANDB_BASE_URL" in planned.missing and "WANDB_API_KEY" not in planned.missing


def test_shell_braces_inside_a_search(corpus):
    job = corpus("train_uspto_50k.yaml").job
    assert job["name"] == "train_uspto50k_bsz64_drop0.3_pdrop0.2_lr0.0005_wd0.1_l6_mlp1024_latent512"
    assert job["command"].endswith(
        "--checkpoint-dir ${AMLT_OUTPUT_DIR} --raw-data-path ${AMLT_DATA_DIR}/data/uspto50k"
    )
    assert job["env"]["AMLT_DATA_DIR"] == "/mnt/default/shufxi/amltdata/retroring"


def test_duplicate_key_and_exponent_as_text(corpus):
    planned = corpus("demo_train.yaml")
    job = planned.job
    assert (job["name"], job["config"]["lr"], job["resources"]["gpus"]) == ("NLG_PT_LR1e-4", 1e-4, 8)
    assert job["command"].endswith("\nbash demo_train.sh 1e-4 full_0429_plan1_cutoff=10")
    assert "NCCL_DEBUG" not in job["env"] and "'submit_args' is already set on line 49" in planned.notes


def test_numpy_expressions(corpus):
    planned = corpus("inf_sweep.yaml")
    assert set(planned.values("wd")) == {2e-5 * 2.0**n for n in range(-3, 3)}
    assert set(planned.values("gclip")) == {0.1, 0.2, 0.4, 0.8}
    assert " --width None " in planned.jobs[0]["command"]


def test_hyperdrive_grid_with_colliding_names(corpus):
    planned = corpus("nerf_synthetic_baseline.yaml")
    assert len(set(planned.each("name"))) == 8
    assert planned.jobs[-1]["name"] == "nerf_synthetic_chair_bat_4096_n_i_128_sch_cosine"
    sweep = planned.sweep
    assert (sweep.method, sweep.metric, sweep.goal, sweep.parallel) == ("grid", "val_pnsr", "maximize", 16)


def test_replicas(corpus):
    job = corpus("default_dpo_multinode.yaml").job
    assert (job["resources"]["nodes"], job["resources"]["gpus"], job["command"][:2]) == (
        4,
        8,
        ["/bin/sh", "-c"],
    )
    assert "$BEAKER_REPLICA_RANK" in shlex.split(job["command"][2])
    assert (job["env"]["BEAKER_REPLICA_COUNT"], job["env"]["WANDB_WATCH"]) == ("<run:nodes>", "false")
    assert job["mounts"]["/oe-adapt-default"] == {"dataset": "oe-adapt-default", "writable": True}


def test_unquoted_go_templates(corpus, monkeypatch):
    for name in ("S3_BUCKET", "S3_PREFIX", "WEKA_BUCKET", "WEKA_PREFIX"):
        monkeypatch.setenv(name, name.lower())
    job = corpus("s3weka.yml").job
    assert job["command"] == ["aws", "s3", "sync", "s3://s3_bucket/s3_prefix", "/weka_bucket/weka_prefix"]
    assert job["description"] == 'Sync contents of S3 bucket "s3_bucket" to WEKA bucket "weka_bucket"'
    assert (list(job["mounts"]), job["env"]["AWS_ACCESS_KEY_ID"]) == (
        ["/weka_bucket"],
        "<secret:AWS_ACCESS_KEY_ID>",
    )


def test_numbers_and_booleans_in_a_command(corpus):
    command = corpus("default_experiment.yaml").job["command"]
    after = dict(itertools.pairwise(command))
    flags = ("--master_port", "--learning_rate", "--add_task_name", "--evaluation_strategy")
    assert [after[flag] for flag in flags] == ["10086", "5e-5", "False", "no"]


def test_fan_in_of_both_versions(corpus):
    old, new = (
        corpus(f"{repo}__parallel-wordcount.yml").jobs[-1] for repo in ("allenai_beaker", "beaker_docs")
    )
    assert old["needs"] == new["needs"] == ["count-1", "count-2", "count-3"]
    assert old["mounts"]["/input/2.txt"] == {"result": "count-2"}
    assert new["mounts"]["/input/2.txt"] == {"result": "count-2", "subpath": "2.txt"}


@pytest.mark.parametrize(
    ("ending", "name", "batch"),
    [
        ("bert_configs.yml", "pretrain_base_384", "16384 = micro-batch 8 x accumulation 512 x replicas 4"),
        (
            "tensorflow2_configs.yml",
            "resnet8_16ipus_bn",
            "2000 = micro-batch 25 x accumulation 5 x replicas 16",
        ),
        ("swin_configs.yaml", "SWIN_TINY", "1024 = micro-batch 4 x accumulation 64 x replicas 4"),
        ("finetuning.yml", "xxl_pod64", "128 = micro-batch 1 x accumulation 32 x replicas 4"),
    ],
)
def test_global_batches(corpus, ending, name, batch):
    assert corpus(ending, configs=[name]).job["description"] == f"global batch {batch}"


def test_floats_print_as_python_prints_them(corpus):
    command = corpus("hellaswag_sweep.yaml").jobs[1]["command"]
    assert command[:3] == ["deepspeed", "run_clm_trainer.py", "--learning_rate=1e-05"]
    assert command[-2:] == ["--lr_scheduler_type=linear", "--warmup_steps=0"]


def test_nested_parameters_and_bounds_as_text(corpus):
    planned = corpus("sweep_conf.yml")
    nested = "--running_settings={'train_n_workers': 8, 'eval_n_workers': 2, 'batch_verbose': True}"
    assert nested in planned.jobs[0]["command"]
    assert 1e-2 <= min(planned.values("delta_inc")) < 0.1 < 1 < max(planned.values("delta_inc")) <= 10
