"""Plans the jobs of a user's own recipe in the worker, since importing it imports torch."""

from pathlib import Path

import msgspec

from runyard.launch.job.worker import call_worker, call_worker_for
from runyard.plan.blueprint import Blueprint
from runyard.plan.planner import OwnRecipeJobs
from runyard.spec.job import Job
from runyard.spec.secrets import Secrets
from runyard.spec.values import Tree, to_json
from runyard.store.run import Run


def own_recipe_jobs(secrets: Secrets, code_of: Run | None = None) -> OwnRecipeJobs:
    """The recipe comes from the code of a run, or else from the project as it is today."""

    def jobs(blueprint: Blueprint, trials: list[Tree]) -> list[Job]:
        request = {"blueprint": blueprint.to_json(), "trials": to_json(trials)}
        if code_of is not None:
            reply = call_worker_for(code_of, "resolve", request, secrets)
        else:
            folder = Path(blueprint.draft.directory, blueprint.file.directory or "")
            reply = call_worker("resolve", request, code_in=folder, secrets=secrets)
        return msgspec.convert(secrets.conceal(reply), list[Job])

    return jobs
