"""What to tell someone whose file does not say what to run."""

import re

from runyard import recipes
from runyard.spec.draft import Draft
from runyard.spec.job import Job
from runyard.spec.values import as_text

_SIGNS = {
    "vilbert": r"vilbert|\bvqa\b",
    "dalle": r"dall.?e\b|loss_img_weight",
    "optimus": r"dim_target_kl|run_lm_vae",
    "umt": r"mono_dataset|pivo_directions",
    "gpt2": r"gpt.?2",
}


def matching_recipe(job: Job) -> str | None:
    text = as_text([job.description, job.env, job.config, list(job.mounts)])
    return next((name for name, sign in _SIGNS.items() if re.search(sign, text, re.IGNORECASE)), None)


def something_to_run(job: Job, draft: Draft) -> str:
    """The end of a sentence that starts with "`run` needs"."""
    remedy = "set `command:` or `recipe:`" if draft.dialect == "native" else "give a command after `--`"
    name = matching_recipe(job)
    if name is None:
        remedy += "" if draft.dialect == "native" else ", or a recipe with --recipe NAME"
    elif name in recipes.BUILT_IN:
        remedy = f"add --recipe {name}, which matches its settings, or {remedy}"
    else:
        remedy += f". Its settings match --recipe {name}, which this version of runyard does not have"
    return f"something to run, since the file names no program: {remedy}."
