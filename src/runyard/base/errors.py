"""The errors that runyard reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class RunyardError(Exception):
    """A failure whose message says everything that the user needs."""

    exit_code = 1


class UserError(RunyardError):
    """A wrong file, flag or setting."""

    exit_code = 2


class Diverged(RunyardError):
    """Training cannot go on, since its numbers are no longer finite."""


class OutOfMemory(RunyardError):
    pass


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, or else the choices, to end an error message with."""
    options = sorted(choices)
    if nearest := difflib.get_close_matches(word, options, n=1, cutoff=0.6):
        return f"Did you mean '{nearest[0]}'?"
    if not options:
        return "There are none to choose from."
    return f"Choose from: {', '.join(options[:30])}{', ...' if len(options) > 30 else ''}."
