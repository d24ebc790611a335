"""Runs the real `tiny-harness` command.

with Process("supervise", folder, state_dir=tmp_path / "state") as service:
    service.agent("desk").send("hello")
    service.kill()
    service.start()  # again, on the same port
"""

import json
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from signal import SIGHUP, SIGKILL, SIGTERM

import httpx
import psutil

COMMAND = str(Path(sys.executable).with_name("tiny-harness"))
PATIENCE = 90


def run_command(*arguments, env=None, **options):
    """Run a command that ends by itself. The result has returncode, stdout and stderr."""
    return subprocess.run(
        [COMMAND, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
        **options,
    )


def until(condition, what="the condition"):
    """The first truthy result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return result


def is_alive(process: psutil.Process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """`supervise`, `serve` or `worker`. Entering starts it and waits until it is ready; leaving kills it."""

    def __init__(
        self, *arguments, state_dir, env=None, bind="127.0.0.1:0", launcher=(), wait=True, **options
    ):
        self.arguments = [*map(str, arguments), "--state-dir", str(state_dir)]
        self.bind = bind
        self.url = None
        self._env = {**os.environ, **(env or {})}
        self._launcher, self._wait, self._options = launcher, wait, options

    def __enter__(self):
        try:
            return self.start(wait=self._wait)
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error):
        self.close()
        print(self.stderr)  # pytest shows it if the test failed

    def start(self, wait=True):
        self._stdout, self._stderr = [], []
        self._popen = subprocess.Popen(
            [*self._launcher, COMMAND, *self.arguments, *(["--bind", self.bind] if self.bind else [])],
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **self._options,
        )
        self.pid = self._popen.pid
        self._readers = [
            threading.Thread(target=_collect, args=pair, daemon=True)
            for pair in [(self._popen.stdout, self._stdout), (self._popen.stderr, self._stderr)]
        ]
        for reader in self._readers:
            reader.start()
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self):
        if (message := self.wait_for_log("ready ", at_start=True)["msg"]).startswith("ready at "):
            self.url = message.removeprefix("ready at ")
            if self.bind and self.bind.endswith(":0"):
                self.bind = self.url.removeprefix("http://")

    @property
    def stdout(self):
        return "".join(self._stdout)

    @property
    def stderr(self):
        return "".join(self._stderr)

    def logs(self, text=""):
        """The JSON log records so far whose message has `text`."""
        records = [json.loads(line) for line in list(self._stderr) if line.startswith("{")]
        return [record for record in records if text in record["msg"]]

    def wait_for_log(self, text, count=1, at_start=False):
        """The `count`th record whose message has `text`."""

        def found():
            ended = not self._readers[1].is_alive()
            records = [r for r in self.logs(text) if not at_start or r["msg"].startswith(text)]
            assert len(records) >= count or not ended, f"it ended before logging {text!r}:\n{self.stderr}"
            return records[count - 1 :]

        return until(found, lambda: f"{text!r} in:\n{self.stderr}")[0]

    def agent(self, agent_id=None, **options):
        """A client of a supervised agent or, with no id, of the one that `serve` serves."""
        return AgentClient(f"{self.url}/agents/{agent_id}" if agent_id else self.url, **options)

    def get(self, path):
        return httpx.get(self.url + path, timeout=PATIENCE)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number):
        self._popen.send_signal(number)

    def reload(self):
        """Send SIGHUP, and return the message that says how it went."""

        def outcomes():
            return [
                r["msg"] for r in self.logs("reload") if r["msg"].startswith(("reloaded", "reload refused"))
            ]

        before = len(outcomes())
        self.signal(SIGHUP)
        return until(lambda: outcomes()[before:], lambda: f"a reload in:\n{self.stderr}")[0]

    def wait(self):
        """The exit code, once all output has been read."""
        code = self._popen.wait(PATIENCE)
        for reader in self._readers:
            reader.join(10)
        return code

    def stop(self, number=SIGTERM):
        self.signal(number)
        return self.wait()

    def kill(self):
        """`kill -9`, then wait for its children to go too. Fails if one is left behind."""
        children = self.descendants()
        try:
            self.stop(SIGKILL)
            until(lambda: not any(map(is_alive, children)), lambda: f"the orphans {children} to end")
        finally:
            _end(children)

    def close(self):
        if self._popen.poll() is None:
            children = self.descendants()
            self._popen.kill()
            _end(children)
        self.wait()


class AgentClient:
    """Just enough A2A, over JSON-RPC. Tasks are the dicts that came over the wire."""

    def __init__(self, url, participant="alice", headers=None):
        self.url = url
        self.headers = {"A2A-Version": "1.0", "X-Participant-Id": participant, **(headers or {})}

    def post(self, method, params, url=None):
        return httpx.post(
            url or f"{self.url}/", json=_request(method, params), headers=self.headers, timeout=PATIENCE
        )

    def call(self, method, params):
        body = self.post(method, params).raise_for_status().json()
        assert "result" in body, body
        return body["result"]

    def send(self, text, wait=True, **fields):
        params = {**message(text, **fields), "configuration": {"returnImmediately": not wait}}
        return self.call("SendMessage", params)["task"]

    def get(self, task_id):
        return self.call("GetTask", {"id": task_id})

    def wait_for(self, task_id, state="COMPLETED"):
        until(lambda: state_of(self.get(task_id)) == state, lambda: f"{state}: {self.get(task_id)}")
        return self.get(task_id)

    def stream(self, method, params):
        """The events of a streaming call, as they arrive. A stream that is cut off raises."""
        request = _request(method, params)
        with httpx.stream(
            "POST", f"{self.url}/", json=request, headers=self.headers, timeout=PATIENCE
        ) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))["result"]


def message(text, **fields):
    return {
        "message": {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}], **fields}
    }


def state_of(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def text_of(task):
    return "".join(part.get("text", "") for part in task["status"]["message"]["parts"])


def details_of(task):
    return task["metadata"]["tiny-harness/task"]


def _request(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def _collect(stream, lines):
    with stream:
        for line in stream:
            lines.append(line)


def _end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
