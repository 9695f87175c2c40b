"""Compares the packages and libraries that runs and their attempts had."""

import hashlib
import os

from runyard.store.records import Environment, Python
from runyard.store.run import Run


def versions_of(python: Python) -> dict[str, str]:
    """Python's own and each package's, with its origin where a version does not say what it holds."""
    origins = {name: f" ({origin})" for name, origin in python.origins.items() if not os.path.isabs(origin)}
    packages = {name: version + origins.get(name, "") for name, version in python.packages.items()}
    return {"python": python.python, **packages}


def changes_between(before: Python, after: Python) -> list[str]:
    old, new = versions_of(before), versions_of(after)
    return [
        f"{name} {old.get(name, 'none')} to {new.get(name, 'none')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def changes_since_submission(environment: Environment) -> list[str]:
    """To the same environment. Another one is no change, since the command may have activated it."""
    before = environment.expected
    is_beside = os.path.dirname(before.interpreter) == os.path.dirname(environment.interpreter)
    is_same = before.interpreter == environment.interpreter or (
        is_beside and before.python == environment.python
    )
    return changes_between(before, environment) if is_same else []


def environments_of(run: Run) -> list[Environment]:
    """Those of the attempts that the run's result comes from: since it last started over."""
    *earlier, last = run.attempts()
    counted = [last]
    for attempt in reversed(earlier):
        if (attempt.path / "output").exists():  # its files were set aside
            break
        if (attempt.path / "config.json").exists():
            counted.insert(0, attempt)
    return [found for attempt in counted if (found := attempt.environment())]


def facts_of(run: Run) -> dict[str, str]:
    """Each version and library. One that changed between attempts has all its values."""
    each = [_facts(environment, run) for environment in environments_of(run)]
    return {
        name: ", then ".join(dict.fromkeys(facts.get(name, "none") for facts in each))
        for name in dict.fromkeys(name for facts in each for name in facts)
    }


def libraries_label(run: Run) -> str:
    """Equal for runs that loaded the same libraries, wherever those lay. Empty for none."""
    loaded = (library for found in environments_of(run) for library in found.libraries)
    libraries = {(library.name, library.digest or str(run.id)) for library in loaded}
    return hashlib.sha256(ascii(sorted(libraries)).encode()).hexdigest()[:8] if libraries else ""


def _facts(environment: Environment, run: Run) -> dict[str, str]:
    facts = {"runyard": environment.runyard, **versions_of(environment)}
    folder = os.path.dirname(environment.interpreter)
    others = [versions_of(one) for one in environment.others if os.path.dirname(one.interpreter) != folder]
    for name in {name: None for other in others for name in other}:
        facts[f"{name} of another Python"] = ", ".join(sorted({one[name] for one in others if name in one}))
    for library in environment.libraries:
        key = f"library {library.name}"
        facts[key] = f"{facts.get(key, '')} {library.digest[:12] or f'unknown in run {run.id}'}".strip()
    return facts
