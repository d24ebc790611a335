"""Everything public, one line each. A released line is a promise: add to the file, never change or remove."""

import dataclasses
import inspect
import re
from pathlib import Path

from cyclopts import Parameter

import tiny_harness
import tiny_harness.fastapi
import tiny_harness.service
import tiny_harness.testing
from tests.support.shop import PROTOCOLS
from tiny_harness import Harness, Settings
from tiny_harness_supervisor.agents import Agents
from tiny_harness_supervisor.app import combined_app
from tiny_harness_supervisor.cli import build_app

SNAPSHOT = Path(__file__).with_name("surface.txt")


def parameters(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name != "self"]))


def python_names():
    for module in (tiny_harness, tiny_harness.fastapi, tiny_harness.service, tiny_harness.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"python {module.__name__}.{name}"
            takes = inspect.isfunction(value) or (inspect.isclass(value) and "__init__" in vars(value))
            yield path + (parameters(value) if takes or dataclasses.is_dataclass(value) else "")
            if inspect.isclass(value) and not (name in tiny_harness.__all__ and module is not tiny_harness):
                for member, found in vars(value).items():
                    if re.match(r"_|model_(config|post_init)", member):
                        continue
                    if isinstance(found, property):
                        yield f"{path}.{member}"
                    elif inspect.isroutine(found):
                        yield f"{path}.{member}{parameters(getattr(value, member))}"


def setting_names(schema, definitions, path):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from setting_names(inner, definitions, path)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}{name}"
        yield from setting_names(inner, definitions, f"{path}{name}.")


def command_names(app, path):
    if app.default_command:
        arguments = app.assemble_argument_collection(default_parameter=Parameter(negative=()))
        yield from (f"{path} {name}" for argument in arguments for name in argument.names if name != "*")
    for name in app:
        if not name.startswith("-"):
            yield f"{path} {name}"
            yield from command_names(app[name], f"{path} {name}")


def route_names(routes, kind):
    for route in routes:
        yield from (f"{kind} {method} {route.path}" for method in getattr(route, "methods", set()) - {"HEAD"})


def surface():
    schema = Settings.model_json_schema()
    yield from python_names()
    yield from setting_names(schema, schema["$defs"], "setting ")
    yield from command_names(build_app(), "command")
    server = {"ui": True, "protocols": PROTOCOLS, "operators": ["olga"]}
    yield from route_names(Harness(Settings(server=server)).routes(), "route")
    yield from route_names(combined_app(Agents(None, None), at_root=False, ui=True).routes, "service route")


def test_the_public_surface_is_as_pinned():
    assert sorted(set(surface())) == SNAPSHOT.read_text().splitlines()
