"""An MCP server without the SDK. It starts at once, and can send what no SDK would.

Its one argument is a JSON object of options. Each call of a tool adds a line to the file `effects`,
and its arguments say how to answer. Tests that serve HTTP use `answer` directly.
"""

import json
import os
import sys
import time
from pathlib import Path

REFUND = {"name": "refund", "inputSchema": {"type": "object"}}
LOOK = {"name": "look", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}


def answer(request, tools=(REFUND, LOOK), capabilities=None):
    """The reply's text. A call gets its own argument `result` or `error`, with ½ as half a pair."""
    params = request.get("params", {})
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}} if capabilities is None else capabilities,
                "serverInfo": {"name": "shop", "version": "1"},
            }
            reply = {"result": result}
        case "tools/list" if tools != "unknown method":
            reply = {"result": {"tools": tools}}
        case "tools/call":
            arguments = params["arguments"]
            about = json.dumps({"pid": os.getpid(), "arguments": arguments})
            reply = {key: arguments[key] for key in ("result", "error") if key in arguments}
            reply = reply or {"result": {"content": [{"type": "text", "text": about}]}}
        case _:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).replace("\\u00bd", "\\ud83d")


def main(exits_on=None, effects=os.devnull, **options):
    for request in map(json.loads, sys.stdin):
        if request["method"] == exits_on:
            sys.exit(f"unexpected {exits_on}")
        if request["method"] == "tools/call":
            arguments = request["params"]["arguments"]
            with Path(effects).open("a") as file:
                file.write("effect\n")
            if arguments.get("exits"):
                return
            time.sleep(arguments.get("seconds", 0))
            for stream in ("stdout", "stderr"):
                line, times = arguments.get(stream, ("", 0))
                print(f"{line}\n" * times, end="", file=getattr(sys, stream), flush=True)
        if "id" in request:
            print(answer(request, **options), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
