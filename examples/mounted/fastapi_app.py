"""The five support-desk agents on a FastAPI app, behind a bearer-token login.

A token is a name signed with $LOGIN_SECRET. `python fastapi_app.py alice` prints one.
"""

import hmac
import os
import sys
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from tiny_harness import Participant, Settings, observe
from tiny_harness.fastapi import harness_router

FILES = sorted((Path(__file__).parents[1] / "support-desk").glob("*.toml"))
BASE_URL = os.environ.get("BASE_URL", "http://127.0.0.1:8000")
SECRET = os.environ.get("LOGIN_SECRET") or sys.exit("Set LOGIN_SECRET to a long random text.")
ROLES = {"sam": ["supervisor"]}


def token_of(name: str) -> str:
    return f"{name}.{hmac.digest(SECRET.encode(), name.encode(), 'sha256').hex()}"


async def log_in(request: Request, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    name = bearer.credentials.rpartition(".")[0]
    if not hmac.compare_digest(bearer.credentials.encode(), token_of(name).encode()):
        raise HTTPException(401, "The token is not valid.", {"WWW-Authenticate": "Bearer"})
    request.state.user = name


async def logged_in_user(request: Request) -> Participant:
    return Participant(request.state.user, roles=ROLES.get(request.state.user, []))


def load(file: Path) -> Settings:
    """Agents call each other through the login too, so each gets a token in its own name."""
    plain = Settings.load(file)
    peers = [{"id": peer.id, "token_env": "OWN_TOKEN"} for peer in plain.agents]
    env = {**os.environ, "OWN_TOKEN": token_of(plain.agent.id)}
    server = {"base_url": BASE_URL, "ui": True}
    return Settings.load(file, env=env, overrides={"server": server, "agents": peers})


agents = [load(file) for file in FILES]
observe(agents[0])

app = FastAPI(title="Support desk", dependencies=[Depends(log_in)])
for settings in agents:
    router = harness_router(settings, participant=logged_in_user)
    app.include_router(router, prefix=f"/agents/{settings.agent.id}")

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] in (settings.agent.id for settings in agents):
        sys.exit("Give one name, which is not an agent's id.")
    print(token_of(sys.argv[1]))
