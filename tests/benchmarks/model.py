"""A Chat Completions server that does as the user's message says. It is bare, to take little CPU.

plain               answers at once
tools COUNT         calls `look_up` that many times in a row, then answers
hop                 delegates "plain" to agent-1, then answers
park                asks the participant a question
sleep               sleeps for three days
stream COUNT RATE   answers with that many tokens, RATE a second
stall               never answers
hold FOLDER         while the folder exists, leaves a mark in it and stalls; later answers with the time
hold-tool FOLDER    calls `hold`, then answers with the time
"""

import asyncio
import json
import math
import os
import re
import socket
import sys
import time
from functools import cache
from pathlib import Path
from uuid import uuid4

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
TICK = 0.01
"""Paced tokens are sent on these ticks, so that one wake-up serves many streams."""


def answer_after(results):
    """The answer counts the good results in the prompt, so it shows that each call was really made."""
    return f"It has shipped. Checks: {results}."


def tokens(count):
    return [f"{number:07} " for number in range(count)]


def frame(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def chunk(delta, finish=None):
    about = {"id": "reply", "object": "chat.completion.chunk", "created": 1, "model": "instant"}
    return frame(json.dumps({**about, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}))


def ending(reason):
    return chunk({}, reason) + frame("[DONE]") + b"0\r\n\r\n"


def say(text):
    return chunk({"role": "assistant", "content": text[:7]}) + chunk({"content": text[7:]}) + ending("stop")


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    made = {"index": 0, "id": f"call_{uuid4().hex[:12]}", "type": "function", "function": function}
    return chunk({"role": "assistant", "tool_calls": [made]}) + ending("tool_calls")


@cache
def token_frames(count):
    return [*(chunk({"content": token}) for token in tokens(count)), ending("stop")]


def pace(writer, count, rate):
    """Sends each token when it is due, whether or not the last was read."""
    loop, frames = asyncio.get_running_loop(), token_frames(count)
    began = loop.time()

    def send(sent):
        due = int((loop.time() - began) * rate) + 1
        if not writer.is_closing():
            writer.write(b"".join(frames[sent:due]))
            if due < len(frames):
                loop.call_at(math.ceil((began + due / rate) / TICK) * TICK, send, due)

    send(0)


def reply(writer, messages):
    asked = max(index for index, message in enumerate(messages) if message["role"] == "user")
    results = [message["content"] for message in messages[asked:] if message["role"] == "tool"]
    text = re.sub(r"\[It is now .*\]\s*", "", messages[asked]["content"])  # An agent with `sleep` adds it.
    order, _, detail = text.partition("\n")[0].partition(" ")
    match order:
        case "tools" if len(results) < int(detail):
            writer.write(HEAD + call("look_up", order=len(results)))
        case "hop" if not results:
            writer.write(HEAD + call("ask_agent-1", request="plain"))
        case "plain" | "tools" | "hop":
            writer.write(HEAD + say(answer_after(sum("shipped" in result for result in results))))
        case "park":
            writer.write(HEAD + call("ask_participant", question="Well?"))
        case "sleep":
            writer.write(HEAD + call("sleep", seconds=3 * 86400, reason="The parcel is due."))
        case "stream":
            writer.write(HEAD)
            pace(writer, *map(int, detail.split()))
        case "hold" if os.path.exists(detail):
            Path(detail, uuid4().hex).touch()
        case "hold-tool" if not results:
            writer.write(HEAD + call("hold", folder=detail))
        case "hold" | "hold-tool":
            writer.write(HEAD + say(str(time.time())))
        case _:
            assert order == "stall", order


async def serve(reader, writer):
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            request = json.loads(await reader.readexactly(length))
            assert request["stream"], "every contender must stream"
            reply(writer, request["messages"])
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main():
    server = await asyncio.start_server(serve, sock=socket.socket(fileno=int(sys.argv[1])), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
