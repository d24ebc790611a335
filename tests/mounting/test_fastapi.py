import json
import re
from typing import Annotated

import jsonschema
import pytest
from fastapi import BackgroundTasks, Depends, Header, HTTPException, Request
from pydantic import BaseModel

from tests.support.mounting import on_fastapi
from tests.support.process import message, state_of, text_of
from tests.support.waiting import eventually
from tiny_harness import Harness
from tiny_harness.testing import ScriptedModel

ORIGIN = "https://shop.example"


@pytest.mark.parametrize("has_own_page", [True, False])
async def test_the_hosts_dependencies_guard_all_but_a_preflight_and_the_console(host, tmp_path, has_own_page):
    def refuse():
        raise HTTPException(418)

    server = {"ui": True, "cors_origins": [ORIGIN], **({"ui_dir": tmp_path} if has_own_page else {})}
    harness = Harness(host.settings(server=server), with_worker=False)
    routes = [route for route in harness.routes() if has_own_page or not route.path.startswith("/ui")]
    async with host.serving(on_fastapi(harness, dependencies=[Depends(refuse)])):
        assert (await host.http.get("/agents/desk/ui/")).status_code == (418 if has_own_page else 200)
        for route in routes:
            path = "/agents/desk" + re.sub(r"{.*?}", "x", route.path)
            for method in route.methods:
                response = await host.http.request(method, path)
                assert response.status_code == (405 if method == "OPTIONS" else 418), (method, path)
            preflight = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
            response = await host.http.options(path, headers=preflight)
            assert response.headers["Access-Control-Allow-Origin"] == ORIGIN


async def test_a_dependency_may_read_the_body_name_the_user_and_add_a_background_task(host):
    audited = []

    async def audit(request: Request, tasks: BackgroundTasks, user: Annotated[str, Header()]):
        request.state.user = user
        tasks.add_task(audited.append, (await request.json())["method"])

    harness = Harness(host.settings(server={"max_request_bytes": 200_000}), model=ScriptedModel("hello"))
    app = on_fastapi(harness, dependencies=[Depends(audit)], participant=lambda request: request.state.user)
    bob = {"User": "bob"}
    async with host.serving(app):
        task = await host.send("hi " * 50_000, headers=bob)
        assert (state_of(task), text_of(task)) == ("COMPLETED", "hello")
        assert (
            "TASK_STATE_COMPLETED"
            in (await host.post("SendStreamingMessage", message("hi"), headers=bob)).text
        )
        assert (await host.post("SendMessage", message("hi " * 70_000), headers=bob)).status_code == 413
        await eventually(lambda: len(audited) == 3)
    assert sorted(audited) == ["SendMessage", "SendMessage", "SendStreamingMessage"]


@pytest.mark.filterwarnings("error")
async def test_openapi_has_the_routes_tagged_per_agent_with_their_schemas_before_any_start(host):
    class Message(BaseModel):
        note: str

    app = on_fastapi(Harness(host.settings("desk")), Harness(host.settings("ledger")))

    @app.post("/notes")
    def add_note(note: Message):
        return note

    document = app.openapi()
    schemas = document["components"]["schemas"]
    assert list(schemas["Message"]["properties"]) == ["note"]
    assert set(re.findall(r'"\$ref": "#/components/schemas/(.*?)"', json.dumps(document))) <= set(schemas)
    for agent in ("desk", "ledger"):
        prefix = f"/agents/{agent}"
        paths = {
            p.removeprefix(prefix): item for p, item in document["paths"].items() if p.startswith(prefix)
        }
        assert {"/", "/message:send", "/tasks/{id}", "/.well-known/agent-card.json", "/_monitor"} <= set(
            paths
        )
        for path, operations in paths.items():
            for operation in operations.values():
                assert operation["tags"] == [agent]
                in_path = [p["name"] for p in operation["parameters"] if p["in"] == "path"]
                assert in_path == re.findall(r"{(.*?)}", path)
        send, rpc = (
            paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            for path in ("/message:send", "/")
        )
        assert "SendStreamingMessage" in rpc["properties"]["method"]["enum"]
        jsonschema.validate(message("hi"), send)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"message": {"parts": "hi"}}, send)


async def test_openapi_keeps_the_parameters_of_the_hosts_dependencies(host):
    def tenant(x_tenant: Annotated[str, Header()]):
        return x_tenant

    app = on_fastapi(Harness(host.settings()), dependencies=[Depends(tenant)])
    parameters = app.openapi()["paths"]["/agents/desk/tasks/{id}"]["get"]["parameters"]
    assert {parameter["name"] for parameter in parameters} == {"x-tenant", "id", "A2A-Version"}
