"""A resolver that verifies JWTs, for `tiny-harness supervise --participant login.py:resolve`.

Run as a script, it stands in for your identity provider and prints a token.
"""

import argparse
import os
import sys
import time

import jwt
from starlette.requests import Request

from tiny_harness import Participant

ALGORITHM = "HS256"
AUDIENCE = "support-desk"
AGENTS = {"front-desk", "ledger", "returns", "order-lookup", "refunds"}
# Claims are stored with the task and told to peers, so only those that tools need are kept.
KEPT_CLAIMS = ("email", "tenant")

SECRET = os.environ.get("JWT_SECRET", "")
if len(SECRET) < 32:
    sys.exit("Set JWT_SECRET to a random text of at least 32 characters.")


def resolve(request: Request) -> Participant | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    try:
        # The algorithm is ours to choose. A token that names another, such as "none", is refused.
        claims = jwt.decode(
            token, SECRET, algorithms=[ALGORITHM], audience=AUDIENCE, options={"require": ["exp", "sub"]}
        )
        kept = {name: claims[name] for name in KEPT_CLAIMS if name in claims}
        participant = Participant(claims["sub"], roles=claims.get("roles", []), claims=kept)
    except (jwt.InvalidTokenError, ValueError):  # Participant raises ValueError for a malformed id or role.
        return None
    # Agents are believed about who the user is, so a customer who signs up as "returns" must not pass.
    if (participant.id in AGENTS) != (claims.get("kind") == "agent"):
        return None
    return participant


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a token.")
    parser.add_argument("name")
    parser.add_argument("--role", action="append", default=[], help="a role; repeat it for more")
    parser.add_argument("--agent", action="store_true", help="for an agent: it lasts 30 days, not an hour")
    given = parser.parse_args()
    if given.agent != (given.name in AGENTS):
        parser.error(f"--agent is for these names, and they need it: {', '.join(sorted(AGENTS))}")
    claims = {
        "sub": given.name,
        "aud": AUDIENCE,
        "exp": int(time.time()) + (30 * 86400 if given.agent else 3600),
        "kind": "agent" if given.agent else "person",
        "roles": given.role,
    }
    print(jwt.encode(claims, SECRET, ALGORITHM))


if __name__ == "__main__":
    main()
