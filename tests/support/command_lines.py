"""Parses a manual's command lines in this process, and runs nothing."""

import click

from runyard.cli.main import runyard


def command_of(words):
    """The command that a line's words begin with, and the words that follow it."""
    command = runyard
    while isinstance(command, click.Group):
        name, *words = words
        command = command.get_command(None, name)
        assert command, name
    return command, words


def parse(words):
    command, rest = command_of(words)
    command.make_context(command.name, rest)
