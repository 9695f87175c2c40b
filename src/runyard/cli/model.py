"""`sample`, `chat`, `eval` and `export`: use the model that a run trained."""

import json
import math
import os
from typing import Any

import click

from runyard.base.errors import UserError
from runyard.base.places import is_url
from runyard.train.sampling import Sampling

_at = click.option(
    "--at", metavar="STEP", default="last", show_default=True, help="The checkpoint: last, best or a step."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")

_CHAT_OPTIONS = ("seed", "temperature", "top_k", "top_p")
_EVAL_KEYS = (
    "train.batch_size",
    "train.micro_batch_size",
    "train.precision",
    "train.device",
    "train.compile",
)


def _usual_options() -> list[click.Parameter]:
    """They are only passed on, each as often as it is given: a recipe may take several prompts."""
    options = Sampling.click_options()
    for option in options:
        option.multiple, option.default = True, () if option.default is None else (option.default,)
    return options


@click.command(
    params=_usual_options(), add_help_option=False, context_settings={"ignore_unknown_options": True}
)
@click.argument("words", metavar="RUN", nargs=-1, type=click.UNPROCESSED)
@_at
@_json
@click.option("-h", "--help", "wants_help", is_flag=True, help="Show this, or with RUN its recipe's options.")
@click.pass_context
def sample(
    context: click.Context, /, words: tuple[str, ...], at: str, as_json: bool, wants_help: bool, **usual: Any
) -> None:
    """Generate with a run's model. Some recipes have other options: see `runyard sample RUN --help`."""
    from runyard.cli.output import print_json

    if wants_help and not words:
        click.echo(context.get_help())
        return
    if not words or words[0].startswith("-"):
        raise UserError("name the run first, as in: runyard sample last --prompt 'Once upon'")
    given = [
        f"--{name.replace('_', '-')}={value}"
        for name, values in usual.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        for value in values
    ]
    reply = _ask("sample", words[0], at, [], words=[*given, *words[1:]], folder=os.getcwd(), help=wants_help)
    if as_json:
        print_json(reply["results"])
    elif results := reply.get("texts", reply["results"]):
        texts = (result if isinstance(result, str) else json.dumps(result) for result in results)
        click.echo(reply["separator"].join(texts))


@click.command(params=[each for each in Sampling.click_options() if each.name in _CHAT_OPTIONS])
@click.argument("run")
@click.option(
    "--length", default=1024, show_default=True, type=click.IntRange(1), help="The most tokens in an answer."
)
@click.option("--system", help="A system prompt, in place of the template's own.")
@_at
def chat(run: str, at: str, **options: Any) -> None:
    """Talk to a run's language model. Each line of standard input is a message, and /new starts again."""
    if not all(math.isfinite(options[name]) for name in ("temperature", "top_p")):
        raise UserError("--temperature and --top-p must be finite numbers.")
    _ask("chat", run, at, [], options=options)


@click.command("eval")
@click.argument("run")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@_at
@click.option(
    "--stride", type=click.IntRange(1), metavar="N", help="For gpt2: start a window every N tokens."
)
@_json
def evaluate(run: str, overrides: tuple[str, ...], at: str, stride: int | None, as_json: bool) -> None:
    """Evaluate a run's model, on its own data or, as with data.valid=other.txt, on other data.

    The results are stored with the run, for `table`, `ls` and `show`.
    """
    from runyard.cli.output import print_json

    results = _evaluate(run, at, [*overrides, *([f"eval.stride={stride}"] if stride else [])])
    if as_json:
        print_json(results)
        return
    for name, value in results.items():
        click.echo(f"{name:<{max(map(len, results))}}  {'not finite' if value is None else f'{value:.7g}'}")


@click.command()
@click.argument("run")
@click.argument("folder")
@_at
@click.option("--adapter", is_flag=True, help="For llm with LoRA: write a PEFT adapter, not a merged model.")
def export(run: str, folder: str, at: str, adapter: bool) -> None:
    """Write a run's model to a new folder: model.safetensors, and all that is needed to load it."""
    if is_url(folder):
        raise UserError(f"FOLDER must be local, not {folder}. Write it here and then upload it.")
    step = _ask("export", run, at, [], folder=os.path.realpath(folder), adapter=adapter)
    click.echo(f"{folder}: the {'adapter' if adapter else 'model'} at step {step}")


def _evaluate(reference: str, at: str, assignments: list[str]) -> dict[str, Any]:
    import msgspec

    from runyard.plan.overrides import parse_overrides
    from runyard.plan.planner import conceal
    from runyard.spec.secrets import Secrets
    from runyard.spec.values import plain
    from runyard.store.evaluations import Evaluation, store_evaluations
    from runyard.store.home import Home

    run = Home.find().run(reference)
    found = msgspec.convert(_ask("eval", str(run.id), at, assignments), list[Evaluation])
    overrides = conceal(parse_overrides(assignments), Secrets.from_environment())
    store_evaluations(run, found, {item.key.removeprefix("config."): plain(item.value) for item in overrides})
    return {name: value for evaluation in found for name, value in evaluation.metrics.items()}


def _ask(operation: str, reference: str, at: str, assignments: list[str], /, **request: Any) -> Any:
    from runyard.launch.job.worker import call_worker_for
    from runyard.launch.submit.recorded_job import revised_job
    from runyard.plan.overrides import parse_overrides
    from runyard.plan.planner import conceal
    from runyard.spec.secrets import Secrets
    from runyard.store.home import Home

    run = Home.find().run(reference)
    job = run.record().job
    if job.recipe is None:
        raise UserError(f"run {run.id} ran a command, not a recipe, so runyard cannot load its model.")
    secrets = Secrets.from_environment()
    overrides = conceal(parse_overrides(assignments), secrets)
    for key in (override.key.removeprefix("config.") for override in overrides):
        if key.startswith(("train.", "optim.", "resources.")) and key not in _EVAL_KEYS:
            raise UserError(f"{key} has no effect on an evaluation; `runyard fork` trains with it.")
    job = revised_job(run, overrides, secrets, current_code=False)
    request.update(run=run.folder, at=at, recipe=job.recipe, config=job.config)
    return call_worker_for(run, operation, request, secrets, stdout=1 if operation == "chat" else 2)
