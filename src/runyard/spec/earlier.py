"""Gives a stored job the settings that its release had no name for, where today's defaults differ."""

from runyard.spec.job import Job

# Of the recipes, and users' subclasses of them, that never validated on the end of their data.
_ALWAYS_SPREAD = {"max_held_back_images", "template_options", "second_text"}


def as_it_ran(job: Job) -> Job:
    """A recipe's stored config is complete, so one that lacks a setting is older than that setting."""
    data = job.config.get("data") if job.recipe else None
    if not isinstance(data, dict) or "valid_from" in data or "valid_fraction" not in data:
        return job
    took_the_end = not (data.get("valid") or data.keys() & _ALWAYS_SPREAD)
    return job.but(config={**job.config, "data": {**data, "valid_from": "end" if took_the_end else "auto"}})
