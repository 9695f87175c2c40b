"""A conversation with a run's language model: a line of standard input is a message."""

import os
import re
import sys
from typing import Any

from runyard.base.console import notice
from runyard.base.errors import UserError
from runyard.data.hub import pin_revisions
from runyard.recipes import recipe_class
from runyard.recipes.llm.recipe import Asking, LLMRecipe, opening
from runyard.store import checkpoints
from runyard.store.run import Run
from runyard.train.setup import open_recipe
from runyard.worker.sample import model_for_sampling

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def handle(request: dict[str, Any]) -> None:
    run, recipe_type = Run(request["run"]), recipe_class(request["recipe"])
    if not issubclass(recipe_type, LLMRecipe):
        raise UserError(f"only the llm recipe's models can chat. Try: runyard sample {run.id}")
    options = Asking(**request["options"])
    pin_revisions(run.record().revisions)
    recipe = open_recipe(
        recipe_type, request["config"], checkpoints.choose(run, request["at"]), continued=False
    )
    assert isinstance(recipe, LLMRecipe)
    if not recipe.uses_template:
        notice(
            f"warning: run {run.id} trained on plain text, not on conversations. "
            "To continue a text, use `runyard sample`."
        )
    for stream in (sys.stdin, sys.stdout):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        converse(recipe, model_for_sampling(recipe, options.seed), options)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def converse(recipe: LLMRecipe, model: Any, options: Asking) -> None:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401 (it gives `input` editing and a history)

        notice("Type a message. /new starts again, and Ctrl-D ends.")
    start = opening(options.system)
    messages = list(start)
    while True:
        try:
            line = input("> " if is_terminal else "").strip()
        except EOFError:
            return
        if line == "/new":
            messages = list(start)
        elif line:
            messages.append({"role": "user", "content": line})
            prompt = recipe.template.prompt_ids(messages)
            while (
                len(prompt) + min(options.length, model.limit // 2) > model.limit
                and len(messages) > len(start) + 1
            ):
                del messages[len(start) : len(start) + 2]
                notice("The oldest exchange no longer fits in the model's context, and is forgotten.")
                prompt = recipe.template.prompt_ids(messages)
            messages.append({"role": "assistant", "content": _stream(recipe, model, prompt, options)})


def _stream(recipe: LLMRecipe, model: Any, prompt: list[int], options: Asking) -> str:
    """Print the answer as it comes, and return it."""
    from runyard.recipes.llm.generation import text_of

    printed = 0

    def show(text: str) -> None:
        nonlocal printed
        print(_CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text[printed:]), end="", flush=True)
        printed = max(printed, len(text))

    def watch(_number: int, so_far: list[int]) -> bool:
        show(text_of(so_far, recipe.template).rstrip("\N{REPLACEMENT CHARACTER}"))  # part of a character
        return False

    [answer] = recipe.answers(model, [prompt], options, watch=watch)
    show(text := text_of(answer, recipe.template))
    print(flush=True)
    if answer[-1] not in recipe.template.stop_ids:
        notice(f"The answer was cut at {len(answer)} tokens; see --length.")
    return text
