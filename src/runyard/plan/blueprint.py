"""A draft with its overrides: everything needed to make the job of any trial, now or later."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runyard import recipes
from runyard.base.errors import UserError, did_you_mean
from runyard.plan.flags import with_flags_fitted
from runyard.plan.mounts import with_local_paths
from runyard.plan.overrides import Override, from_here
from runyard.plan.recipe_config import complete, nested, set_setting
from runyard.spec.draft import COMMAND_LINE, Draft
from runyard.spec.job import Job, is_own_recipe
from runyard.spec.job_file import JobFile, read_job_file, written
from runyard.spec.settings import Settings, located
from runyard.spec.sweep import Parameter, read_parameters
from runyard.spec.template import can_fill, env_of, escape, fields_in, render_name
from runyard.spec.values import Tree, assign, flatten, from_json, has_key, merge, to_json, without


@dataclass(frozen=True)
class Blueprint:
    draft: Draft  # with the job keys' overrides already in it
    overrides: list[Override] = field(default_factory=list)  # of config keys
    typed_in: Path = field(default_factory=Path.cwd)  # what relative paths on the command line mean

    @functools.cached_property
    def file(self) -> JobFile:
        return read_job_file(self.draft)

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The swept keys. An override of one fixes it."""
        found = read_parameters(written(self.draft, "sweep.parameters"), self.draft.locate)
        fixed = {override.key for override in self.overrides}
        for key in fixed & found.keys():
            if self.place_of_parameter(key) == COMMAND_LINE:
                raise UserError(f"{key} is both swept and set on the command line; give it once.")
        return {key: parameter for key, parameter in found.items() if key not in fixed}

    @property
    def has_own_recipe(self) -> bool:
        """Whether the config's class is the user's, which only the worker may import."""
        return is_own_recipe(self.file.recipe)

    def place_of_parameter(self, key: str) -> str:
        return self.draft.locate(f"sweep.parameters.{key}")

    def job(self, values: Tree, config_class: type[Settings] | None = None) -> Job:
        """The job of the trial with these values. A user's own recipe needs its `config_class`."""
        job = self._bare_job
        settings = [*values.items(), *((override.key, override.value) for override in self.overrides)]
        if job.recipe is None:
            job = self._with_free_config(job, settings, job.directory)
            job = with_flags_fitted(job, written(self.draft, "config"), self.typed_keys)
        elif self.draft.original is not None:
            return self._translated(job, settings, config_class or self._built_in_config_class)
        else:
            kind = config_class or self._built_in_config_class
            self._refuse_translated_variables(kind)
            config = _with_settings(self._recipe_config, settings, kind)
            config = complete(kind, config, self._locate, self.base_of)
            job = job.but(config=with_local_paths(config, job.mounts) if job.mounts else config)
        return job if job.name_template is None else job.but(name=self._name(job.name_template, job))

    def _refuse_translated_variables(self, kind: type[Settings]) -> None:
        for name in getattr(kind, "translated_variables", ()):
            if self.draft.places.get(f"env.{name}") == COMMAND_LINE:
                raise UserError(
                    f"env.{name} would have no effect: it is read only when the original's file is run with "
                    "--recipe. Run that file again, or change the recipe's own keys, such as train.seed."
                )

    def _with_free_config(self, job: Job, settings: list[tuple[str, Any]], directory: str) -> Job:
        config = written(self.draft, "config")
        for key, value in settings:
            config = assign(
                config, key, from_here(value, self.typed_in, directory) if self._is_typed(key) else value
            )
        return job.with_config(config)

    def _translated(self, job: Job, settings: list[tuple[str, Any]], kind: type[Settings]) -> Job:
        """A key of the file's is set before the translation, and one of the recipe's after it."""
        from runyard.plan import translate

        assert self.draft.original is not None
        own = written(self.draft, "config")
        on_top = [
            (key, value)
            for key, value in settings
            if self._is_typed(key) and not has_key(own, key) and key.partition(".")[0] in kind.model_fields
        ]
        earlier = [setting for setting in settings if setting not in on_top]
        original = self._with_free_config(job, earlier, self.draft.original["directory"])
        try:
            typed = _with_settings({}, on_top, kind)
            translation, base = translate.translate(original, self.draft, kind, self.typed_keys, typed)
        except UserError as error:
            raise UserError(located(self.draft.locate("command"), str(error))) from None
        if translation.command is not None:
            if on_top:
                raise UserError(f"{on_top[0][0]} has no effect, since these flags ask for no training.")
            job = job.but(
                recipe=None, command=translation.command, name_template=None, notes=translation.notes
            )
            return job.with_config({}).but(env={}, mounts={})
        config = _with_settings(_with_settings({}, list(translation.config.items()), kind), on_top, kind)

        def is_on_top(key: str) -> bool:
            return any(key == typed or key.startswith(f"{typed}.") for typed, _ in on_top)

        def locate(key: str) -> str:
            source = f", from {translation.sources[key]}" if key in translation.sources else ""
            return COMMAND_LINE if is_on_top(key) else self.draft.locate("command") + source

        config = complete(kind, config, locate, lambda key: self.typed_in if is_on_top(key) else base)
        both = original.but(config=merge(config, original.config))
        name = job.name if job.name_template is None else self._name(job.name_template, both)
        job = job.but(name=name, name_template=None, config=config, env=env_of(original))
        return translate.finished(job, translation)

    def to_json(self) -> Tree:
        draft = {**vars(self.draft), "directory": str(self.draft.directory), "notes": [], "missing": []}
        overrides = [[override.key, override.value] for override in self.overrides]
        return to_json({"draft": draft, "overrides": overrides, "typed_in": str(self.typed_in)})

    @classmethod
    def from_json(cls, stored: Tree) -> "Blueprint":
        tree = from_json(stored)
        draft = Draft(**{**tree["draft"], "directory": Path(tree["draft"]["directory"])})
        return cls(draft, [Override(*pair) for pair in tree["overrides"]], Path(tree["typed_in"]))

    @functools.cached_property
    def _bare_job(self) -> Job:
        job = self.file.job(self.draft.default_name, self.draft.directory)
        if job.recipe is None and "command" not in self.draft.data:  # an empty one is for `run` to ask for
            message = "the job needs `recipe:` (such as gpt2) or `command:`."
            raise UserError(located(self.draft.locate(""), message))
        if job.name_template is not None or not self.parameters:
            return job
        varied = [key for key, parameter in self.parameters.items() if len(parameter.points() or "..") > 1]
        parts = [f"{key.rpartition('.')[2]}={{{key}{_name_format(self.parameters[key])}}}" for key in varied]
        stem = escape(job.name, dict.fromkeys(self.parameters))
        return job.but(name_template="-".join([stem, *parts]))

    @functools.cached_property
    def _recipe_config(self) -> Tree:
        return nested(written(self.draft, "config"))

    @functools.cached_property
    def _built_in_config_class(self) -> type[Settings]:
        try:
            return recipes.config_class(self.file.recipe or "")
        except UserError as error:
            raise UserError(located(self.draft.locate("recipe"), str(error))) from None

    def _name(self, template: str, job: Job) -> str:
        if self.draft.dialect == "native":
            for part in fields_in([template]):
                if not can_fill(part.key, job.config):
                    hint = did_you_mean(part.key, flatten(job.config))
                    message = f"{part.written} in the name is not a config key. {hint}"
                    raise UserError(located(self.draft.locate("name"), message))
        try:
            return render_name(template, job)
        except UserError as error:
            raise UserError(located(self.draft.locate("name"), str(error))) from None

    @functools.cached_property
    def typed_keys(self) -> list[str]:
        """The config keys that were set or swept on the command line."""
        swept = [key for key in self.parameters if self.place_of_parameter(key) == COMMAND_LINE]
        return [*swept, *(override.key for override in self.overrides)]

    def _is_typed(self, key: str) -> bool:
        return any(key == typed or key.startswith(f"{typed}.") for typed in self.typed_keys)

    def _locate(self, key: str) -> str:
        if self._is_typed(key):
            return COMMAND_LINE
        return self.place_of_parameter(key) if key in self.parameters else self.draft.locate(f"config.{key}")

    def base_of(self, key: str) -> Path:
        return self.typed_in if self._is_typed(key) else self.draft.directory


def _with_settings(config: Tree, settings: list[tuple[str, Any]], kind: type[Settings]) -> Tree:
    """A setting such as `model.width` also clears the narrower ones that its class says it `covers`."""
    covers: dict[str, tuple[str, ...]] = getattr(kind, "covers", {})
    for key, _ in settings:
        config = functools.reduce(without, covers.get(key, ()), config)
    for key, value in settings:
        config = set_setting(config, key, value)
    return config


def _name_format(parameter: Parameter) -> str:
    return "" if parameter.points() is not None else ":.3g"
