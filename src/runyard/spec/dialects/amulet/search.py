"""The `search` section: its parameters as a native sweep, and its format strings as native templates."""

import re
import string
from typing import Any

from runyard.base.errors import UserError, did_you_mean
from runyard.spec.dialects.amulet.expressions import Evaluator
from runyard.spec.dialects.amulet.functions import Distribution
from runyard.spec.dialects.amulet.variables import Variables
from runyard.spec.dialects.section import Section, as_python_reads, numeric, stem_of
from runyard.spec.template import escape, fields_in
from runyard.spec.values import Spelled, Tree, as_text, plain, spelled

_ONE_WORD = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_SHELL_VARIABLE = re.compile(r"(?<=\$\$)\{(?!\{)[^{}]*\}")


class Search:
    def __init__(self, section: Section, variables: Variables) -> None:
        self._section, self._variables = section, variables
        self._evaluator = Evaluator()
        self._type = section.one_of("type", ("grid", "random", "hyperdrive")) or "hyperdrive"
        self._method = self._type
        if self._type == "hyperdrive":
            sampling = section.one_of("sampling", ("grid", "random", "bayesian"))
            self._method = "bayes" if sampling in (None, "bayesian") else sampling
        self.parameters: Tree = {}
        self.places = {"sweep": section.place()}
        for entry in section.sections("params"):
            if not re.fullmatch(r"\w[\w./-]*", name := entry.required("name")) or name in self.parameters:
                raise entry.error(
                    "name", f"'{name}' is used twice, or holds more than letters, digits and _."
                )
            self.parameters[name] = self._parameter(entry, name)
            self.places[f"sweep.parameters.{name}"] = entry.place()
        if not self.parameters:
            raise section.error("params", "is empty, so there is nothing to search.")

    def sweep(self) -> Tree:
        section = self._section
        sweep = {
            "method": self._method,
            "parameters": self.parameters,
            "max_trials": section.whole("max_trials", 1),
            "seed": section.whole("seed"),
        }
        section.no_effect("max_duration_hours")
        if self._type == "hyperdrive":
            sweep |= self._hyperdrive()
        else:
            section.no_effect("sampling", "parallel_trials", "metrics", "early_termination")
        return {key: value for key, value in sweep.items() if value is not None}

    def name(self, job: Section) -> str | None:
        """The name's template, with whatever it takes to tell the trials apart."""
        if job.raw("name") is None:
            return None
        name = self.template(job.word("name", job.raw("name")), job.place("name"), None)
        named = {field.key for field in fields_in([name])}
        varied = [
            key for key, values in self.parameters.items() if not isinstance(values, list) or values[1:]
        ]
        if "*" in named or not (unnamed := [key for key in varied if key not in named]):
            return name
        job.reading.notes.append(
            f"{job.place('name')}: the trials' names would repeat, so the other parameters' values are "
            "added to them."
        )
        return f"{name}_{self._auto(unnamed, 3)}"

    def template(self, written: str, place: str, job_name: str | None) -> str:
        fill = self._variables.fill if job_name is None else self._variables.fill_line
        text = fill(_SHELL_VARIABLE.sub(r"{\g<0>}", written), place, _doubled)
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UserError(f"{place}: {error}; in a job_template, a brace is written twice.") from None
        template = literal = ""
        expected = 0
        for before, name, spec, conversion in parts:
            literal += before
            if name is not None:
                if conversion not in (None, "s") or "{" in (spec or ""):
                    raise UserError(
                        f"{place}: the field {{{name}}} takes only a plain format, as in {{lr:.2f}}."
                    )
                field = self._field(name, spec or "", place, job_name)
                expected += len(self._own_fields(field))
                template, literal = template + escape(literal, self.parameters) + field, ""
        template += escape(literal, self.parameters)
        if len(self._own_fields(template)) != expected:
            raise UserError(
                f"{place}: runyard cannot put a parameter right after $ or inside its own braces."
            )
        return template

    def _own_fields(self, template: str) -> list[str]:
        return [field.key for field in fields_in([template]) if field.key in self.parameters]

    def _field(self, name: str, spec: str, place: str, job_name: str | None) -> str:
        if name in self.parameters:
            values = self.parameters[name]
            # Amulet inserts text as it is, and files rely on "--a 1" or "" becoming two words or none.
            is_text = isinstance(values, list) and not all(
                _ONE_WORD.fullmatch(as_text(one)) for one in values
            )
            if spec in ("", "s"):
                spec = "raw" if (self._is_spelled(name) if job_name is None else is_text) else ""
            return f"{{{name}:{spec}}}" if spec else f"{{{name}}}"
        if name == "auto":
            letters = re.match(r"\d{1,4}", spec)
            return self._auto(list(self.parameters), int(letters[0]) if letters else None)
        built_in = {
            "experiment_name": re.sub(r"[^\w.-]", "_", stem_of(self._section.reading.path)),
            "search_type": self._type,
            "random_string": "{*:hash}",
            **({"job_name": job_name} if job_name else {}),
        }
        if name not in built_in:
            hint = did_you_mean(name, [*self.parameters, *built_in])
            raise UserError(f"{place}: {{{name}}} is not a parameter of the search. {hint}")
        return built_in[name]

    def _auto(self, names: list[str], letters: int | None) -> str:
        formats = {name: ":raw" * self._is_spelled(name) for name in names}
        formats |= {name: ":.3g" for name in names if not isinstance(self.parameters[name], list)}
        return "_".join(f"{name[:letters]}_{{{name}{formats[name]}}}" for name in names)

    def _is_spelled(self, name: str) -> bool:
        return isinstance(values := self.parameters[name], list) and any(
            isinstance(one, Spelled) for one in values
        )

    def _parameter(self, entry: Section, name: str) -> Any:
        spec = entry.one_of("spec", ("discrete", "uniform", "log_uniform", "hyperdrive"))
        if spec in ("uniform", "log_uniform"):
            low, high = entry.number("low"), entry.number("high")
            if low is None or high is None:
                raise entry.error("", f"{name} is {spec}, which needs the numbers `low` and `high`.")
            values: Any = Distribution({"low": float(low), "high": float(high), "log": spec == "log_uniform"})
        elif isinstance(values := entry.raw("values"), str):
            values = self._evaluated(entry, name)
        elif isinstance(values, list):
            place = entry.place("values")
            values = [self._variables.fill(one, place) if isinstance(one, str) else one for one in values]
        if isinstance(values, Distribution):
            if self._method == "grid" and not all(
                type(values.native.get(end)) is int for end in ("low", "high")
            ):
                raise entry.error("", f"{name} is continuous, which a grid cannot list; use type: random.")
            return values.native
        if values is None or values == [] or isinstance(values, dict):
            raise entry.error("values", f"of {name} should be a list with at least one value.")
        return [_printed(value) for value in (values if isinstance(values, list) else [values])]

    def _evaluated(self, entry: Section, name: str) -> Any:
        if entry.reading.lacks_variable(text := entry.required("values")):
            return [text]
        try:
            values = self._evaluator.evaluate(text)
            if callable(values):
                raise ValueError("it gives a function")
        except ValueError as error:
            reason = str(error) + "." * (not str(error).endswith("?"))
            raise entry.error("values", f"of {name} cannot be evaluated: {reason}") from None
        return values

    def _hyperdrive(self) -> Tree:
        section, notes = self._section, self._section.reading.notes
        settings: Tree = {"parallel": section.whole("parallel_trials", 1)}
        if not (metrics := section.sections("metrics")):
            section.no_effect("early_termination")
            if self._method == "bayes":
                notes.append(
                    f"{section.place()}: Bayesian sampling needs `metrics`, so the trials are random."
                )
                settings["method"] = "random"
            return settings
        settings |= {
            "metric": metrics[0].required("name"),
            "goal": metrics[0].one_of("goal", ("minimize", "maximize")),
        }
        for other in metrics[1:]:
            other.no_effect(*other.tree)
        if self._method == "bayes":
            settings["parallel"] = settings["parallel"] or 1
        if stopping := section.section("early_termination"):
            first = max(stopping.whole("delay_evaluation") or 1, stopping.whole("evaluation_interval") or 1)
            stopping.no_effect(*(key for key in stopping.tree if key not in stopping.asked))
            notes.append(f"{stopping.place()}: successive halving takes the place of the termination policy.")
            settings["early_stop"] = {"min_step": first, "unit": "report"}
        return settings


def _printed(value: Any) -> Any:
    """The value with the spelling that Python's `format` gives it."""
    value = as_python_reads(value)
    if isinstance(value, bool):
        return spelled(value, str(value))
    return str(plain(value)) if value is None or isinstance(value, dict | list) else numeric(value)


def _doubled(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
