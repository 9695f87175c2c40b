"""The `runyard` command. Each subcommand's module is imported only when it is used."""

import gc
import importlib
import os
import signal
import sys

import click

from runyard.base.console import notice
from runyard.base.errors import RunyardError, did_you_mean
from runyard.base.version import VERSION

# By section: each command's place, and its line in `runyard --help`.
_SECTIONS = {
    "Start": {
        "run": ("run:run", "Run a job file, an example or any command."),
        "plan": ("plan:plan", "Show the jobs that `run` would start."),
        "resume": ("run:resume", "Continue a run or a sweep."),
        "fork": ("run:fork", "Start a new run from another, with changes."),
        "init": ("init:init", "Copy an example job file to edit."),
        "settings": ("settings:settings", "List a recipe's settings, or write a schema for an editor."),
        "demo": ("demo:demo", "Train a small GPT, and show its curve and a sample."),
    },
    "Look": {
        "ls": ("ls:ls", "List runs."),
        "show": ("show:show", "Show a run's or a sweep's record."),
        "logs": ("logs:logs", "Print or follow a run's log."),
        "metrics": ("show:metrics", "Print a run's metrics, one row a step."),
        "files": ("files:files", "List the files that a run wrote."),
        "diff": ("diff:diff", "Show how two runs differ."),
        "why": ("why:why", "Explain how a run ended, or read a log for faults."),
        "table": ("table:table", "Make a table of results, averaged over seeds."),
        "plot": ("plot:plot", "Draw curves in the terminal, or as PNG or SVG."),
        "report": ("plot:report", "Write runs to one HTML file, to send to someone."),
        "ui": ("ui:ui", "Serve a web page of the runs."),
    },
    "Use a model": {
        "sample": ("model:sample", "Generate from a run's model."),
        "chat": ("model:chat", "Talk to a run's language model."),
        "eval": ("model:evaluate", "Evaluate a run's model."),
        "export": ("model:export", "Write a run's model to a folder."),
    },
    "Manage": {
        "wait": ("manage:wait", "Wait for runs to end."),
        "cancel": ("manage:cancel", "End queued or running runs."),
        "pull": ("pull:pull", "Fetch the files of a run on another machine."),
        "tag": ("manage:tag", "Add or remove a run's tags."),
        "note": ("manage:note", "Add a note to a run."),
        "rm": ("housekeeping:rm", "Remove runs."),
        "gc": ("housekeeping:gc", "Free the space of old checkpoints, snapshots and caches."),
        "pack": ("housekeeping:pack", "Write a run, with its code, to one file."),
        "restore": ("restore:restore", "Write a run's code, command and requirements to a folder."),
        "track": ("track:track", "Copy runs to TensorBoard or Weights & Biases."),
        "import": ("housekeeping:import_", "Add a packed run, or an UnsupervisedMT log, to your runs."),
        "data": ("data:data", "Convert, inspect and make data files."),
        "doctor": ("doctor:doctor", "Check this machine, or a cluster and its links."),
        "completion": ("completion:completion", "Print the script that completes commands in a shell."),
    },
}
_COMMANDS = {name: place for section in _SECTIONS.values() for name, (place, _) in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _, name = _COMMANDS[cmd_name].partition(":")
        return getattr(importlib.import_module(f"runyard.cli.{module}"), name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"there is no command '{args[0]}'. {did_you_mean(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), line) for name, (_, line) in section.items()])


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(VERSION, prog_name="runyard")
def runyard() -> None:
    """Run, record, resume and compare machine-learning experiments. To begin:

    \b
      runyard run gpt2-tiny data.train=book.txt
      runyard run -- python train.py --lr 3e-4

    RUN is a run's number, its name or `last`; where a command takes several, also a range (3-7) or a
    sweep (s2). Runs are kept in their home: RUNYARD_HOME, else the nearest ./runs.
    """


def main() -> None:
    gc.set_threshold(200_000)  # long listings and plans make many objects and next to no garbage
    for stream in (sys.stdout, sys.stderr):  # names and samples can hold what the locale cannot show
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if any("\ud800" <= letter <= "\udfff" for word in sys.argv[1:] for letter in word):
            raise click.UsageError("an argument holds bytes that are not UTF-8.")
        code = runyard.main(prog_name="runyard", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        code = 128 + signal.SIGINT
    except RunyardError as error:
        notice(f"error: {error}")
        code = error.exit_code
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    except OSError as error:
        notice(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
        code = 1
    gc.freeze()  # or Python searches all that was imported for garbage before it exits
    sys.exit(code if isinstance(code, int) else 0)
