"""`init`."""

import shlex
from pathlib import Path

import click

from runyard import recipes
from runyard.base.console import notice
from runyard.base.errors import UserError, did_you_mean


@click.command()
@click.argument(
    "example",
    required=False,
    shell_complete=lambda _, __, typed: [name for name in recipes.examples() if name.startswith(typed)],
)
@click.argument("target", metavar="[FILE]", required=False, type=click.Path(path_type=Path))
def init(example: str | None, target: Path | None) -> None:
    """Copy a packaged example to FILE (by default EXAMPLE.yaml), to edit. With no name, list them."""
    examples = recipes.examples()
    if example is None:
        print("\n".join(examples))
        return
    if example not in examples:
        raise UserError(f"there is no example '{example}'. {did_you_mean(example, examples)}")
    if target is None or target.is_dir():
        target = (target or Path()) / examples[example].name
    try:
        with target.open("xb") as file:
            file.write(examples[example].read_bytes())
    except FileExistsError:
        raise UserError(
            f"{target} already exists; name another file: runyard init {example} other.yaml"
        ) from None
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}.") from None
    print(target)
    notice(f"Edit it, then: runyard run {shlex.quote(str(target))}")
