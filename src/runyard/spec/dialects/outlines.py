"""Which keys each format allows under which: what it takes to tell a flattened file's nesting.

A mapping lists its keys, with `ANY` for names that the user chooses and `NEEDS` for those it must have. A
list holds the shape of its entries, a tuple the alternatives, and None is a value on the key's own line.
"""

from typing import Any

ANY, NEEDS = "*", "!"
Outline = dict[str, Any]


def _keys(names: str, needs: str = "", **nested: Any) -> Outline:
    return {**dict.fromkeys(names.split()), NEEDS: frozenset(needs.split()), **nested}


_WORDS = [None]
_FREE: Outline = {ANY: None}
_SETTINGS: Outline = {ANY: (None, _WORDS)}

_BEAKER_V1 = _keys(
    "description desc image dockerImage blueprint resultPath",
    args=_WORDS,
    env=_FREE,
    datasetMounts=[_keys("datasetId containerPath subPath")],
    requirements=_keys("cpu cpuCount memory gpuCount gpuType preemptible"),
)
_BEAKER_TASK = _keys(
    "name cluster replicas leaderSelection hostNetworking propagateFailure propagatePreemption timeout "
    "synchronizedStartTimeout",
    needs="image|spec",
    image=_keys("beaker docker"),
    command=_WORDS,
    arguments=_WORDS,
    envVars=([_keys("name value secret")], _FREE),
    datasets=[_keys("mountPath subPath", source=_keys("beaker hostPath weka result secret url"))],
    result=_keys("path"),
    resources=_keys("gpuCount cpuCount memory sharedMemory"),
    context=_keys("cluster priority preemptible"),
    constraints=_keys("", cluster=_WORDS, hostname=_WORDS),
    spec=_BEAKER_V1,
    dependsOn=[_keys("parentName containerPath")],
)
BEAKER = _keys("version description budget", retry=_keys("allowedTaskRetries"), tasks=[_BEAKER_TASK])

_AMULET_JOB = _keys(
    "name sku sku_count process_count_per_node mpi priority sla_tier preemptible identity execution_mode",
    command=_WORDS,
    tags=_WORDS,
    aml_mpirun=_keys("process_count_per_node communicator", needs="process_count_per_node"),
    submit_args=_keys("max_run_duration_seconds", env=_FREE, container_args=_keys("shm_size cpus memory")),
)
_CONTAINER = "storage_account_name container_name mount_dir mount_path local_dir is_output use_phillyfs"
AMULET = _keys(
    "description",
    auth=_keys("vc cluster", docker=_keys("image registry username")),
    target=_keys("service name vc cluster workspace_name resource_group subscription_id queue"),
    environment=_keys("image registry username conda_yaml_file", setup=_WORDS, image_setup=_WORDS, env=_FREE),
    storage={ANY: _keys(_CONTAINER, mount_options=_WORDS)},
    code=_keys("local_dir remote_dir code_upload", ignore=_WORDS),
    data=_keys("local_dir remote_dir storage_id data_upload"),
    env_defaults=_FREE,
    jobs=[_AMULET_JOB],
    search=_keys(
        "type sampling max_trials parallel_trials max_duration_hours seed",
        job_template=_AMULET_JOB,
        params=[_keys("name spec low high", values=_WORDS)],
        metrics=[_keys("name goal")],
        early_termination=_keys("policy evaluation_interval delay_evaluation slack_factor slack_amount"),
    ),
)

_WANDB_PARAMETER = _keys("value distribution min max q mu sigma a b", values=_WORDS, probabilities=_WORDS)
_WANDB_PARAMETER["parameters"] = {ANY: _WANDB_PARAMETER}
WANDB = _keys(
    "program method name project entity description run_cap job",
    command=_WORDS,
    metric=_keys("name goal target", needs="name"),
    parameters={ANY: _WANDB_PARAMETER},
    early_terminate=_keys("type min_iter max_iter s eta strict"),
    scheduler=_keys("job num_workers"),
)


def native(has_recipe: bool) -> Outline:
    """A command's config is taken to be flat, and a recipe's to be made of the sections that all share."""
    sections = dict.fromkeys(("train", "data", "model", "parallel"), _SETTINGS)
    distribution = _keys("low high log step round mean deviation alpha beta", values=_WORDS, weights=_WORDS)
    job = _keys(
        "name description recipe directory image retries hang_timeout",
        command=_WORDS,
        inputs=_WORDS,
        shared=_WORDS,
        config={**sections, "optim": {"name": None, **_SETTINGS}} if has_recipe else _SETTINGS,
        sweep=_keys(
            "method metric goal at target max_trials keep parallel seed",
            parameters={ANY: (_WORDS, distribution)},
            early_stop=(None, _keys("min_step max_step factor unit method")),
        ),
        resources=_keys("nodes gpus cpus processes memory time"),
        env=_FREE,
        mounts={ANY: (None, _keys("source dataset result secret output subpath writable optional"))},
        resume=(_WORDS, _keys("", args=_WORDS, command=_WORDS)),
    ) | dict.fromkeys(("needs", "metrics", "tags"), _WORDS)
    return {**job, "jobs": [job]}
