"""Checks and completes the configs of a user's own recipe."""

from typing import Any

from runyard.plan.blueprint import Blueprint
from runyard.recipes import recipe_class
from runyard.spec.job import Job
from runyard.spec.values import from_json


def handle(request: dict[str, Any]) -> list[Job]:
    blueprint = Blueprint.from_json(request["blueprint"])
    config_class = recipe_class(blueprint.file.recipe or "").Config
    return [blueprint.job(values, config_class) for values in from_json(request["trials"])]
