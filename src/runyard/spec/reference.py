"""What the settings classes say of themselves: a list for people, and a JSON Schema for editors.

A setting's meaning is the string below its field. Reading those takes the source, so it happens only here.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema, to_jsonable_python

from runyard.spec.job_file import JobFile

_KINDS = {
    "integer": "integer",
    "number": "number",
    "string": "text",
    "boolean": "true, false",
    "null": "null",
}


class Setting(NamedTuple):
    key: str
    takes: str
    default: Any
    meaning: str


def settings_of(model: type[BaseModel]) -> list[Setting]:
    schema = model.model_json_schema(schema_generator=_Described)
    return list(_leaves(schema, schema.get("$defs", {}), ""))


def job_file_schema(recipes: Mapping[str, type[BaseModel]]) -> JsonSchemaValue:
    """It marks no file that runyard accepts. `plan` finds more mistakes."""
    models = [(model, "validation") for model in (JobFile, *recipes.values())]
    references, definitions = models_json_schema(models, schema_generator=_ForEditors)  # type: ignore[arg-type]
    job = definitions["$defs"].pop(JobFile.__name__)
    job["properties"]["recipe"]["examples"] = list(recipes)
    job["properties"]["jobs"] = {
        "type": "array",
        "items": {"$ref": "#"},
        "description": "Jobs that share the rest.",
    }
    job["allOf"] = [
        {
            "if": {"properties": {"recipe": {"const": name}}, "required": ["recipe"]},
            "then": {"properties": {"config": references[model, "validation"]}},
        }
        for name, model in recipes.items()
    ]
    return {"$schema": _ForEditors.schema_dialect, **job, "title": "runyard job file", **definitions}


class _Described(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, model = super().model_schema(schema), schema["cls"]
        meanings = _meanings(model)
        for name, field in described["properties"].items():
            field.pop("title", None)
            if meaning := meanings.get(name):
                field["description"] = meaning
            declared = model.model_fields[name]
            if declared.default_factory and not isinstance(made := declared.default_factory(), BaseModel):
                field["default"] = to_jsonable_python(made)
        return described


class _ForEditors(_Described):
    """A file may say less than the classes need, since overrides add to it, and spell it in more ways."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        described.pop("required", None)
        return {**described, "type": ["object", "null"], "patternProperties": {r"\.": {}}}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return {"type": ["string", "number", "boolean", "null"]}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        is_whole_model = schema["schema"]["type"] == "model-fields"
        return inner if is_whole_model else {"anyOf": [inner, {"not": {"type": "object"}}]}


def _meanings(model: type) -> dict[str, str]:
    found = {}
    for kind in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
        for field, below in itertools.pairwise(ast.iter_child_nodes(definition)):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    return found


def _leaves(schema: JsonSchemaValue, definitions: JsonSchemaValue, prefix: str) -> Iterator[Setting]:
    for name, field in schema["properties"].items():
        options = [_resolved(option, definitions) for option in field.get("anyOf", [field])]
        section = next((option for option in options if "properties" in option), None)
        if section is None or "description" in field:
            takes = ", ".join(dict.fromkeys(_takes(option, definitions) for option in options))
            yield Setting(prefix + name, takes, field.get("default"), field.get("description", ""))
        if section is not None:
            yield from _leaves(section, definitions, f"{prefix}{name}.")


def _resolved(schema: JsonSchemaValue, definitions: JsonSchemaValue) -> JsonSchemaValue:
    return definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _takes(schema: JsonSchemaValue, definitions: JsonSchemaValue) -> str:
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if schema.get("type") == "array":
        items = _resolved(schema.get("items") or {}, definitions)
        return f"list of {_takes(items, definitions)}" if "enum" in items else "list"
    return "mapping" if schema.get("type") == "object" else _KINDS.get(schema.get("type", ""), "any")
