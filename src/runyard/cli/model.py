"""`sample` and `eval`: use the model that a run trained."""

import math
from typing import Any

import click

from runyard.base.errors import UserError

_at = click.option("--at", default="last", show_default=True, help="The checkpoint: last, best or a step.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")

_EVAL_KEYS = (
    "train.batch_size",
    "train.micro_batch_size",
    "train.precision",
    "train.device",
    "train.compile",
)


@click.command()
@click.argument("run")
@_at
@click.option("--prompt", default="", help="The text to continue.")
@click.option("--length", type=click.IntRange(1), default=200, show_default=True, help="Tokens to add.")
@click.option("--count", type=click.IntRange(1), default=1, show_default=True, help="How many samples.")
@click.option(
    "--temperature",
    type=click.FloatRange(0),
    default=0.8,
    show_default=True,
    help="0 takes the likeliest token.",
)
@click.option("--top-k", type=click.IntRange(0), help="Draw from only this many of the likeliest tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Draw from only the likeliest tokens whose probabilities add up to this.",
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, show_default=True)
@_json
def sample(run: str, at: str, as_json: bool, **options: Any) -> None:
    """Generate text with a run's model."""
    from runyard.cli.output import print_json

    for name in ("temperature", "top_p"):
        if not math.isfinite(options[name]):
            raise UserError(f"--{name.replace('_', '-')} must be a finite number.")
    if any("\ud800" <= letter <= "\udfff" for letter in options["prompt"]):
        raise UserError("--prompt has bytes that are not UTF-8.")
    texts = _ask("sample", run, at, [], options={**options, "top_k": options["top_k"] or None})
    if as_json:
        print_json(texts)
    else:
        click.echo(f"\n{'-' * 40}\n".join(texts))


@click.command("eval")
@click.argument("run")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@_at
@_json
def evaluate(run: str, overrides: tuple[str, ...], at: str, as_json: bool) -> None:
    """Evaluate a run's model, on its own data or on other data: data.valid=other.txt."""
    from runyard.cli.output import print_json

    results = _ask("eval", run, at, list(overrides))
    if as_json:
        print_json(results)
        return
    for name, value in results.items():
        click.echo(f"{name:<{max(map(len, results))}}  {'not finite' if value is None else f'{value:.7g}'}")


def _ask(operation: str, reference: str, at: str, words: list[str], **request: Any) -> Any:
    from runyard.launch.recorded import revised_job
    from runyard.launch.worker_calls import call_worker_for
    from runyard.plan.overrides import parse_overrides
    from runyard.plan.planner import conceal
    from runyard.spec.secrets import Secrets
    from runyard.store.home import Home

    run = Home.find().run(reference)
    job = run.record().job
    if job.recipe is None:
        raise UserError(f"run {run.id} ran a command, not a recipe, so runyard cannot load its model.")
    secrets = Secrets.from_environment()
    overrides = conceal(parse_overrides(words), secrets)
    for key in (override.key.removeprefix("config.") for override in overrides):
        if key.startswith(("train.", "optim.", "resources.")) and key not in _EVAL_KEYS:
            raise UserError(f"{key} has no effect on an evaluation; `runyard fork` trains with it.")
    job = revised_job(run, overrides, secrets, current_code=False)
    request.update(run=run.folder, at=at, recipe=job.recipe, config=job.config)
    return call_worker_for(run, operation, request, secrets)
