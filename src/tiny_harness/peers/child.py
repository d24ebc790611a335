"""What a parent reads from its child. None of it is trusted."""

import hashlib

from pydantic import TypeAdapter

from tiny_harness import wire
from tiny_harness.peers.remote import RemoteTask
from tiny_harness.task.details import TASK_KEY
from tiny_harness.task.requests import Request
from tiny_harness.task.transcript import Usage

_MAX_TEXT = 8000
_USAGE = TypeAdapter(Usage)


class ChildTask(RemoteTask):
    @property
    def status_text(self) -> str:
        return wire.text_of(self.task.status.message.parts)[:_MAX_TEXT]

    @property
    def answer(self) -> str:
        """The artifacts and the final message, with what they repeat of each other said once."""
        artifacts, final = self.artifact_text.strip(), wire.text_of(self.task.status.message.parts).strip()
        if final in artifacts or artifacts in final:
            return max(artifacts, final, key=len) or self.last_words
        return f"{artifacts}\n\n{final}"

    @property
    def usage(self) -> Usage:
        match wire.to_json(self.task.metadata).get(TASK_KEY):
            case {"usage": reported} if usage := wire.parse(_USAGE, reported):
                return Usage(max(0, usage.input_tokens), max(0, usage.output_tokens))
            case _:
                return Usage()

    def as_question(self, peer: str) -> Request:
        """The status of a waiting peer that does not ask in our format."""
        status = self.task.status
        asking = status.message.message_id or status.timestamp.ToNanoseconds()
        request_id = hashlib.sha256(f"{self.task.id} {asking} {self.status_text}".encode()).hexdigest()[:32]
        return Request("question", peer, self.status_text or "More input is needed.", request_id)
