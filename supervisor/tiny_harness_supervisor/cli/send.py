"""`tiny-harness send`."""

import asyncio
import shlex
import sys
import termios
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tiny_harness.errors import ConfigError

if TYPE_CHECKING:
    from tiny_harness.task.requests import Response
    from tiny_harness_supervisor.chat.turn import ChatTurn

UNFINISHED, INTERRUPTED = 3, 130

Participant = Annotated[str | None, Parameter(help="Who you are. By default your login name.")]
Headers = Annotated[
    tuple[str, ...],
    Parameter(help='An HTTP header, as "Name: value". Repeat it for more.', show_default=False),
]


def send(
    url: str,
    text: Annotated[str, Parameter(allow_leading_hyphen=True, show_default=False)] = "",
    /,
    *,
    participant: Participant = None,
    context: str | None = None,
    task: str | None = None,
    header: Headers = (),
    json: bool = False,
    request: str | None = None,
    file: Annotated[tuple[Path, ...], Parameter(show_default=False, negative="")] = (),
    save_to: Path | None = None,
) -> int:
    """Send one message and print the answer.

    The answer goes to stdout and progress to stderr. On a terminal, questions and approvals are asked there.
    Exits 0 if the task completed, 1 if it failed or was canceled, and 3 if it waits: for your reply,
    for an approver, or for over a minute.

    ```
    tiny-harness send http://127.0.0.1:8080/agents/front-desk "Where is order 48213?"
    tiny-harness send http://127.0.0.1:8080/agents/front-desk - < letter.txt > answer.md
    tiny-harness send http://127.0.0.1:8080/agents/front-desk --task ID --request ID yes
    tiny-harness send http://127.0.0.1:8080/agents/claims "My car." --file dent.jpg --save-to out
    ```

    Parameters
    ----------
    url
        The agent's URL.
    text
        The message, or - to read it from stdin. A file needs none.
    context
        Continue this conversation.
    task
        Reply to this task.
    json
        Print the task as JSON in place of the answer.
    request
        Reply to this request of the task, and to no other that has taken its place.
    file
        Attach this file. Repeat it for more.
    save_to
        Save the files that the task returns in this folder. Nothing is overwritten.
    """
    from tiny_harness import wire
    from tiny_harness.task.requests import Response
    from tiny_harness_supervisor.chat import client, files
    from tiny_harness_supervisor.chat.printer import Printer
    from tiny_harness_supervisor.chat.turn import ChatTurn

    url = client.base_url(url)
    http = client.http_client(participant, header)
    if request and not task:
        raise ConfigError("--request names a request of a task. Give that task with --task.")
    attached, words = [*map(files.read_file, file)], _read(text) if text or not file else ""
    folder = save_to and files.make_folder(save_to)
    content = Response(words, request_id=request) if request else words
    message = client.new_message(content, context_id=context or "", task_id=task or "", files=attached)
    turn, printer = ChatTurn(stops_at_wait=True), Printer(as_json=json)

    async def connect() -> client.RemoteAgent:
        agents = await client.discover(http, url)
        if len(agents) > 1:
            choices = ", ".join(url + agent.path for agent in agents)
            raise ConfigError(f"{url} has several agents. Send to one of them: {choices}")
        return await client.RemoteAgent.at(http, url + agents[0].path)

    # The loop pauses while we prompt, so that Ctrl-C and line editing work there as in any program.
    with asyncio.Runner() as runner:
        try:
            agent = runner.run(connect())
            runner.run(agent.send(message, turn, printer.update))
            while turn.needs_reply:
                printer.tell(turn.status_text)
                if not (reply := _prompt(turn)):
                    break
                message = client.new_message(reply, context_id=turn.task.context_id, task_id=turn.task.id)
                runner.run(agent.send(message, turn, printer.update))
            printer.finish(turn)
            for path in runner.run(agent.save_files(turn, folder)) if folder else ():
                printer.tell(f"Saved {path}")
        except KeyboardInterrupt:
            printer.tell(f"\nTask {turn.task.id} goes on without you." if turn.task.id else "")
            return INTERRUPTED
        finally:
            runner.run(http.aclose())

    for part in turn.files:
        if not (folder and (part.HasField("raw") or wire.stored_id(part))):
            printer.tell(f"File: {part.filename} {part.url}".strip())
    who = ["--participant", participant] if participant else []
    if turn.waiting:
        command = shlex.join(["tiny-harness", "tui", "--url", agent.url, *who])
        also = " with your --header flags" if header else ""  # They may hold a secret.
        printer.tell(turn.status_text or turn.waiting.text)
        printer.tell(f"To look at task {turn.task.id} again, run this{also} and press Ctrl+O: {command}")
        return UNFINISHED
    if turn.needs_reply:
        which = ["--request", turn.request.request_id] if turn.request else []
        command = shlex.join(["tiny-harness", "send", agent.url, *who, *which, "--task", turn.task.id])
        printer.tell(f"The task waits for your reply. Send it with: {command} REPLY")
        return UNFINISHED
    if turn.state != "COMPLETED":
        printer.tell(f"Task {turn.task.id} ended {turn.state}. {turn.status_text}".strip())
        return 1
    if turn.task.context_id and not context and not json and sys.stderr.isatty():
        printer.tell(f"(To continue: --context {shlex.quote(turn.task.context_id)})")
    return 0


def _read(text: str) -> str:
    try:
        text = (sys.stdin.buffer.read() if text == "-" else text.encode()).decode("utf-8-sig")
    except UnicodeError:
        raise ConfigError("The message is not UTF-8 text. Save it as UTF-8 and send it again.") from None
    if not text.strip():
        raise ConfigError("The message is empty. Give some text, or - to read it from stdin.")
    return text.replace("\r\n", "\n").rstrip()


def _prompt(turn: "ChatTurn") -> "str | Response | None":
    """The reply typed at the terminal. None if there is no terminal, or at the end of input."""
    from tiny_harness.task.requests import read_words
    from tiny_harness_supervisor.chat.replies import READING_SECONDS

    request = turn.request
    approval = request and request.type == "approval"
    while sys.stdin.isatty() and sys.stderr.isatty():
        if approval:  # What is typed before it can have been read was not meant for it.
            time.sleep(READING_SECONDS)
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        print("Approve? [yes/no] " if approval else "> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            break
        # The reply names its request, so it cannot count for another one that has replaced it meanwhile.
        if line.strip() and (reply := read_words(request, line) if request else line.strip()):
            return reply
        if approval and line.strip():
            print('Nothing was sent. Answer "yes", or "no" and then your reason.', file=sys.stderr)
    return None
