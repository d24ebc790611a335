"""The states of a task and of a call, and the only moves between them.

Invariants:
- A task's terminal state has no way out, so a late result can never overwrite it.
- Only a working task can complete.
- A task that is not terminal can always be canceled or fail.
- A call that asks cannot start, and a call that has its outcome cannot start again.
"""

from enum import StrEnum


class State(StrEnum):
    SUBMITTED = "SUBMITTED"
    WORKING = "WORKING"
    INPUT_REQUIRED = "INPUT_REQUIRED"
    AUTH_REQUIRED = "AUTH_REQUIRED"
    """It waits for an approval that is not its caller's to give, here or at a peer."""
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"
    REJECTED = "REJECTED"

    @property
    def terminal(self) -> bool:
        return self not in MOVES

    @property
    def has_failed(self) -> bool:
        return self in (State.FAILED, State.REJECTED)

    @property
    def settled(self) -> bool:
        """Whether it has ended or waits for a person."""
        return self.terminal or self in PARKED


def state_value(name: str) -> str:
    """Turn a state as an operator types it, such as input-required, into its value in `State`."""
    return name.upper().replace("-", "_")


PARKED = {State.INPUT_REQUIRED, State.AUTH_REQUIRED}
_ABORTED = {State.FAILED, State.CANCELED}

MOVES = {
    State.SUBMITTED: {State.WORKING, State.REJECTED, *_ABORTED},
    State.WORKING: {State.WORKING, State.COMPLETED, *PARKED, *_ABORTED},
    State.INPUT_REQUIRED: {State.WORKING, *PARKED, *_ABORTED},
    State.AUTH_REQUIRED: {State.WORKING, *PARKED, *_ABORTED},
}


class CallState(StrEnum):
    PENDING = "pending"
    """Ready for the runner: the model has just made it, or its request has just been answered."""
    ASKING = "asking"
    """It needs a person: for its question, its approval, or its child's request."""
    RUNNING = "running"
    """The task's owner is making it, so it may take effect at any moment."""
    WAITING = "waiting"
    """For its child, an answer from outside, the end of its sleep, or the time of its next try or check."""
    WITHDRAWING = "withdrawing"
    """Its task has ended, and its child is still to be canceled, or its outcome to be checked."""
    DONE = "done"
    SETTLED = "settled"
    """It was done with an unknown outcome, and the real one has become known since."""


_ENDED = {CallState.DONE, CallState.WITHDRAWING}

CALL_MOVES = {
    CallState.PENDING: {CallState.ASKING, CallState.RUNNING, CallState.WAITING, *_ENDED},
    CallState.ASKING: {CallState.ASKING, CallState.PENDING, CallState.WAITING, *_ENDED},
    CallState.RUNNING: {CallState.WAITING, *_ENDED},
    CallState.WAITING: {CallState.ASKING, CallState.RUNNING, CallState.WAITING, *_ENDED},
    CallState.WITHDRAWING: {CallState.DONE, CallState.SETTLED},
    CallState.DONE: {CallState.SETTLED},
}


class Overtaken(Exception):
    """The task has moved on: it ended, or a newer attempt took over. The change is rolled back."""
