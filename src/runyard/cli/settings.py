"""`settings`."""

import json
import shutil
import textwrap

import click

from runyard import recipes
from runyard.cli.output import print_json
from runyard.spec.job import is_own_recipe
from runyard.spec.job_file import JobFile
from runyard.spec.reference import Setting, job_file_schema, settings_of
from runyard.train.config import RecipeConfig

_INTRODUCTION = """\
# Settings

`runyard settings --markdown` writes this page, and `runyard settings RECIPE` prints one recipe's settings.
An example such as `gpt2-tiny` has values of its own, which `runyard plan` shows.

For completion in an editor that uses the YAML language server, run
`runyard settings --schema > runyard.schema.json` and start the job file with
`# yaml-language-server: $schema=runyard.schema.json`."""


@click.command()
@click.argument("recipe", required=False, shell_complete=lambda *_: list(recipes.BUILT_IN))
@click.option("--schema", is_flag=True, help="Print a JSON Schema of the job file, for an editor.")
@click.option("--markdown", is_flag=True, help="Print the whole reference as Markdown.")
def settings(recipe: str | None, schema: bool, markdown: bool) -> None:
    """List a recipe's settings with their defaults and meanings. With no RECIPE, the job file's keys.

    The built-in recipes are llm, classifier, gpt2, optimus, umt, dalle, image_tokenizer and vilbert.
    """
    names = [recipe] if recipe else list(recipes.BUILT_IN)
    classes = {
        name: recipes.recipe_class(name).Config if is_own_recipe(name) else recipes.config_class(name)
        for name in names
    }
    if schema:
        print_json(job_file_schema(classes))
    elif markdown:
        shared = settings_of(RecipeConfig)
        print(_INTRODUCTION, _section("Job file", settings_of(JobFile)), sep="\n\n", end="\n\n")
        print(_section("Every recipe", shared))
        for name, kind in classes.items():
            print("\n" + _recipe_section(name, settings_of(kind), shared))
    else:
        width = min(shutil.get_terminal_size().columns, 110)
        for setting in settings_of(classes[recipe] if recipe else JobFile):
            print(f"{setting.key} = {_written(setting.default)}   ({setting.takes.replace('`', '')})")
            print(textwrap.indent(textwrap.fill(setting.meaning, width - 4), "    "))


def _recipe_section(name: str, listed: list[Setting], shared: list[Setting]) -> str:
    """A shared setting that only has another default is named with that default, and not explained again."""
    explained = {(setting.key, setting.takes, setting.meaning) for setting in shared}
    own = [setting for setting in listed if (setting.key, setting.takes, setting.meaning) not in explained]
    changed = [setting for setting in listed if setting not in shared and setting not in own]
    defaults = ", ".join(f"`{setting.key}={_written(setting.default)}`" for setting in changed)
    return _section(name, own) + (f"\n\nThis recipe has other defaults: {defaults}." if changed else "")


def _section(title: str, listed: list[Setting]) -> str:
    rows = [
        (f"`{setting.key}`", setting.takes, _written(setting.default), setting.meaning.replace("|", r"\|"))
        for setting in listed
    ]
    lines = [
        f"| {' | '.join(row)} |" for row in (("Key", "Takes", "Default", "Meaning"), ("---",) * 4, *rows)
    ]
    return "\n".join([f"## {title}", "", *lines])


def _written(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(value)
