"""runyard's own job file: one job, or a list under `jobs` that shares the other keys."""

from pathlib import Path
from typing import Any

from runyard.base.errors import UserError
from runyard.spec.draft import Draft
from runyard.spec.values import merge
from runyard.spec.yaml_tree import LinedDict, LinedList, places_of


def read(tree: Any, path: Path) -> list[Draft]:
    if tree is None:
        raise UserError(f"{path} is empty; a job file needs at least `recipe:` or `command:`.")
    if not isinstance(tree, LinedDict):
        raise UserError(f"{path}:1: a job file must be a mapping with keys such as `recipe:` or `command:`.")
    directory = path.absolute().parent
    shared = {key: value for key, value in tree.items() if key != "jobs"}
    places = {"": str(path), **places_of(tree, str(path))}
    if "jobs" not in tree:
        return [Draft(shared, directory, path.stem, places=places)]
    jobs = tree["jobs"]
    if not (isinstance(jobs, LinedList) and jobs and all(isinstance(job, LinedDict) for job in jobs)):
        raise UserError(f"{places['jobs']}: `jobs` must be a list of mappings, each with a job's keys.")
    return [
        Draft(
            merge(shared, job),
            directory,
            f"{path.stem}-{number}",
            places={**places, "": f"{path}:{line}", **places_of(job, str(path))},
        )
        for number, (job, line) in enumerate(zip(jobs, jobs.lines, strict=True), start=1)
    ]
