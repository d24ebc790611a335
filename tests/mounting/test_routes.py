"""What holds however the routes are mounted: the 503, the resolver, and each switch."""

import re

import httpx
import pytest

from tests.support.mounting import CARD, on_starlette
from tests.support.process import details_of, message
from tiny_harness import Harness, RouteOptions
from tiny_harness.testing import ScriptedModel

ORIGIN = "https://shop.example"
PREFLIGHT = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
STRICT = {"ui": True, "cors_origins": [ORIGIN], "max_request_bytes": 500, "rate_limit_per_minute": 10}


async def test_every_route_answers_a_json_503_before_the_start_and_after_the_stop(host, mount, tmp_path):
    harness = Harness(host.settings(server={"ui": True}), with_worker=False)
    routes = [route for route in harness.routes() if not route.path.startswith("/ui")]
    requests = [(m, re.sub(r"{.*?}", "x", route.path)) for route in routes for m in route.methods]
    app = mount(harness)

    async def assert_unavailable():
        assert (await http.get("/ui/")).status_code == 200  # It says so itself, and recovers.
        for method, path in requests:
            response = await http.request(method, path)
            assert response.status_code == 503, (method, path)
            assert method == "HEAD" or "lifespan" in response.json()["error"]["message"]

    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url=f"{host.url}/agents/desk"
    ) as http:
        await assert_unavailable()
        assert not (tmp_path / "state").exists()
        for _ in range(2):
            async with app.router.lifespan_context(app):
                assert (await http.get(CARD)).status_code == 200
            await assert_unavailable()


async def test_a_resolver_alone_names_the_participant_and_its_failure_is_a_500(host, mount):
    async def resolve(request):
        if request.headers.get("Session") == "broken":
            raise RuntimeError("the session store is down")
        return request.headers.get("Session")

    model, admin = ScriptedModel("hello"), {"X-Participant-Id": "admin"}
    async with host.serving(mount(Harness(host.settings(), model=model), participant=resolve)):
        task = await host.send("hi", headers={**admin, "Session": "alice"})
        assert details_of(task)["participants"][0] == {"id": "alice", "role": "reporter"}
        as_bob = {"X-Participant-Id": "alice", "Session": "bob"}
        assert (await host.post("GetTask", {"id": task["id"]}, headers=as_bob)).json()["error"][
            "code"
        ] == -32001

        broken = {**admin, "Session": "broken"}
        for response in (
            await host.post("SendMessage", message("hi"), headers=broken),
            await host.http.post("/agents/desk/message:send", json=message("hi"), headers=broken),
        ):
            assert response.status_code == 500
            assert "session store" not in response.text
        assert len(model.requests) == 1


async def test_a_resolver_that_finds_nobody_is_like_a_request_without_the_header(host):
    plain, resolving = (Harness(host.settings(name), with_worker=False) for name in ("plain", "resolving"))
    app = on_starlette(plain, resolving, participant=lambda request: None)
    app.mount("/by-header", plain.asgi_app())
    async with host.serving(app):
        for method, params in [("SendMessage", message("hi")), ("ListTasks", {}), ("GetTask", {"id": "x"})]:
            nobody = await host.post(method, params, at="/agents/resolving")
            assert nobody.content == (await host.post(method, params, at="/by-header", headers={})).content
        assert (
            "names no participant" in (await host.post("SendMessage", message("hi"), at="/agents/plain")).text
        )


async def probe(host):
    """What each switch governs, as a caller sees it."""
    return {
        "cors": (await host.http.options("/agents/desk/", headers=PREFLIGHT)).status_code,
        "monitor": (await host.http.get("/agents/desk/_monitor")).status_code,
        "push": (await host.http.post("/agents/desk/a2a/push/x.0")).status_code,
        "ui": (await host.http.get("/agents/desk/ui/")).status_code,
        "limits": (
            (await host.post("GetTask", {"id": "x" * 500})).status_code,
            [(await host.post("ListTasks", {})).status_code for _ in range(11)][-1],
        ),
    }


ON = {"cors": 200, "monitor": 200, "push": 401, "ui": 200, "limits": (413, 429)}
OFF = {"cors": 405, "monitor": 404, "push": 404, "ui": 404, "limits": (200, 200)}


@pytest.mark.parametrize("switch", [None, *OFF])
async def test_each_switch_is_on_by_default_and_turns_off_only_its_own_part(host, mount, switch):
    options = RouteOptions(**{switch: False} if switch else {})
    harness = Harness(host.settings(server=STRICT), with_worker=False)
    async with host.serving(mount(harness, options=options)):
        assert await probe(host) == {key: OFF[key] if key == switch else ON[key] for key in ON}


@pytest.mark.parametrize(
    ("sections", "resolver", "warning"),
    [
        ({"server": {"base_url": "https://agents.example"}}, None, "without a participant resolver"),
        ({"agents": [{"id": "ledger"}]}, str, '"ledger" has no token_env'),
        ({"agents": [{"id": "ledger"}]}, None, None),
        ({"server": {"base_url": "https://agents.example"}}, str, None),
    ],
)
async def test_a_public_agent_without_a_resolver_and_a_sibling_without_a_token_are_warned_of(
    host, caplog, sections, resolver, warning
):
    harness = Harness(host.settings(**sections))
    harness.locate(on_starlette(harness, participant=resolver))
    assert [(r.agent, warning in r.message) for r in caplog.records] == ([("desk", True)] if warning else [])
