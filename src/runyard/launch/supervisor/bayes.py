"""Picks a Bayesian trial's values when it starts, from a study rebuilt out of the sweep's runs."""

import random
from collections.abc import Sequence
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from runyard.launch.job.own_recipe import own_recipe_jobs
from runyard.launch.job.pins import PinnedRuns
from runyard.launch.job.prepare import recipe_data, with_starting_run
from runyard.launch.project.fingerprints import Fingerprints
from runyard.plan.blueprint import Blueprint
from runyard.plan.planner import make_jobs
from runyard.spec.secrets import Secrets
from runyard.spec.sweep import Choice, Parameter, Range
from runyard.spec.values import Tree, plain
from runyard.store import records
from runyard.store.home import Home
from runyard.store.query.results import has_diverged, read_results
from runyard.store.records import RunRecord
from runyard.store.run import Attempt
from runyard.store.status import LIVE, SETTLED, summarize_all
from runyard.store.sweeps import Sweep

_QUANTILES = 256
_ASKS = 20  # for values that have not been tried

Observation = tuple[Tree, float | None]
"""A trial's values, and its cost; None while it runs."""


def settle_trial(attempt: Attempt, record: RunRecord, secrets: Secrets) -> None:
    """Choose the values, and rewrite the run's record and request with them."""
    assert record.trial is not None
    home = Home.of(attempt.run)
    rules = Sweep(home.path, record.trial.sweep).record()
    blueprint = Blueprint.from_json(rules.blueprint)
    history: list[Observation] = []
    for other in read_results(summarize_all(home.existing(rules.runs)), sweep=rules).comparable().summaries:
        if other.record.trial is not None and (values := other.record.trial.values) is not None:
            if other.state.status in LIVE:
                history.append((values, None))
            elif other.state.status in (*SETTLED, "failed"):
                has_result = other.state.status in SETTLED and not has_diverged(other, [rules.metric or ""])
                result = other.metrics.get(rules.metric or "") if has_result else None
                history.append((values, rules.cost(result)))
    assert blueprint.file.sweep is not None
    seed = random.Random(f"{blueprint.file.sweep.seed}/{record.trial.slot}").getrandbits(32)
    chosen = suggest(blueprint.parameters, history, seed, random_trials=min(10, max(3, len(rules.runs) // 4)))
    request = attempt.request()
    job = make_jobs(blueprint, [chosen], own_recipe_jobs(secrets, attempt.run))[0].but(
        resources=request.job.resources
    )
    job, held = PinnedRuns.of([attempt.run], renewed=chosen.keys()).hold(job, chosen)
    job = with_starting_run(job, home)
    trial = msgspec.structs.replace(record.trial, values=plain(chosen))
    data = Fingerprints(home.path).of_inputs(job)
    if job.recipe:
        (reads,) = recipe_data([job], secrets, held=[held], code_of=attempt.run)
        reads.pins.keep_in(attempt.run.path)
        data |= reads.data
        record = msgspec.structs.replace(record, weights=reads.pins.weights, revisions=reads.pins.revisions)
    attempt.ensure_newest()
    records.write(attempt.path / "request.json", msgspec.structs.replace(request, job=job))
    attempt.run.write_record(msgspec.structs.replace(record, job=job, trial=trial, data=data))


def suggest(
    parameters: dict[str, Parameter], history: list[Observation], seed: int, random_trials: int
) -> Tree:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes = {key: _Axis(parameter) for key, parameter in parameters.items()}
    space = {key: axis.distribution for key, axis in axes.items()}
    # The constant liar keeps trials that run at the same time away from each other.
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials, constant_liar=True)
    study = optuna.create_study(sampler=sampler)
    for values, cost in history:
        try:
            params = {key: axis.position(values[key]) for key, axis in axes.items()}
            state = TrialState.RUNNING if cost is None else TrialState.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=space, value=cost, state=state)
            )
        except (KeyError, ValueError):  # from before the sweep's space was changed
            continue
    tried = [values for values, _ in history]
    for _ in range(_ASKS):
        chosen = {key: axes[key].value(position) for key, position in study.ask(space).params.items()}
        if plain(chosen) not in tried:
            break
    return chosen


class _Axis:
    """A parameter as Optuna searches it: by value for a range, else by index."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        self._points: Sequence[Any] = ()
        self.distribution: BaseDistribution
        if isinstance(parameter, Range):
            margin = 0 if parameter.log else (parameter.spacing or 0) / 2  # the ends get a whole step's share
            self.distribution = FloatDistribution(
                parameter.low - margin, parameter.high + margin, log=parameter.log
            )
        elif isinstance(parameter, Choice):
            self._points = parameter.values
            self.distribution = CategoricalDistribution(range(len(self._points)))
        else:
            generator = random.Random(0)
            self._points = sorted(parameter.draw(generator) for _ in range(_QUANTILES))
            self.distribution = IntDistribution(0, _QUANTILES - 1)

    def value(self, position: Any) -> Any:
        return (
            self._parameter.nearest(position)
            if isinstance(self._parameter, Range)
            else self._points[position]
        )

    def position(self, value: Any) -> Any:
        return value if isinstance(self._parameter, Range) else plain(list(self._points)).index(value)
