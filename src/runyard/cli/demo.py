"""`demo`: a first run that needs no data of the user's and no download."""

import shutil
import sys
import sysconfig
from pathlib import Path

import click

from runyard.base.console import notice

_NAME = "demo"
_SETTINGS = (
    f"name={_NAME}",
    "data.tokenizer=bpe",
    "data.vocab_size=1024",
    "data.max_held_back_tokens=10000",
    "train.steps=250",  # about two minutes on two old cores
    "train.eval_every=50",
)
_PROMPT = "def read(self"
_NEXT = (
    ("sample {id} --prompt 'class '", "more text from this model"),
    ("resume {id} train.steps=2000", "train it further"),
    ("fork {id} optim.lr=0.003", "the same run with a smaller learning rate"),
    ("ls", "compare the runs"),
    ("run gpt2-tiny data.train=book.txt", "train on your own text"),
)


@click.command()
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
def demo(overrides: tuple[str, ...]) -> int:
    """Train a small GPT on Python's standard library, then show its loss curve and a sample."""
    from runyard.cli.model import sample
    from runyard.cli.plot import losses_in_text
    from runyard.cli.run import run
    from runyard.store.home import Home

    library = Path(sysconfig.get_path("stdlib"))
    notice(f"Training a small GPT on the Python code in {library}.")
    settings = {
        word.partition("=")[0]: word for word in (f"data.train={library}/*.py", *_SETTINGS, *overrides)
    }
    if code := run.main(["gpt2-tiny", *settings.values()], "runyard demo", standalone_mode=False):
        return code
    trained = Home.find().select([settings["name"].partition("=")[2]])[-1]
    click.echo(f"\n{losses_in_text(trained)}\n\nWhat it writes after '{_PROMPT}':\n")
    sample.main(
        [str(trained.id), "--prompt", _PROMPT, "--length", "120", "--top-k", "20"], standalone_mode=False
    )
    click.echo("\nNext, try:")
    commands = {f"{_program()} {words.format(id=trained.id)}": purpose for words, purpose in _NEXT}
    for command, purpose in commands.items():
        click.echo(f"  {command:<{max(map(len, commands))}}  # {purpose}")
    return 0


def _program() -> str:
    """How to call runyard from here: `make demo` leaves it in a virtual environment that is not active."""
    script = Path(sys.executable).with_name("runyard")
    if shutil.which("runyard") or not script.exists():
        return "runyard"
    return str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)
