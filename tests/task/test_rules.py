"""Whatever happens to a task, its calls and its runners, in whatever order, the invariants hold."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tiny_harness import Reply, ToolCall, ToolResult, UserMessage
from tiny_harness.task import progress
from tiny_harness.task.budget import Budget
from tiny_harness.task.calls import Call
from tiny_harness.task.decisions import AlreadyDecided
from tiny_harness.task.delegation import ChildSnapshot, DelegationRecord, SubTask
from tiny_harness.task.messages import InboxFull, receive
from tiny_harness.task.notes import GO_ON
from tiny_harness.task.requests import Incoming, Request
from tiny_harness.task.states import MOVES, CallState, Overtaken, State
from tiny_harness.task.task import Conversation, Task
from tiny_harness.telemetry.spans import TraceIds

KINDS = ["pay", "pay_if_approved", "idempotent", "delegate"]
picks = st.integers(0, 11)
has_calls = precondition(lambda self: self.task.open_calls)
has_flights = precondition(lambda self: self.flights)


def one_of(items, pick):
    return items[pick % len(items)]


class Life(RuleBasedStateMachine):
    """Runners here are careless: they try every move at any time, and only the rules hold them back."""

    def __init__(self):
        super().__init__()
        budget = Budget(max_steps=6, max_depth=1)
        self.task = Task(
            id="t", agent="a", reporter="r", context_id="c", conversation=Conversation(key="k"), budget=budget
        )
        self.events, self.entries, self.unread, self.told = [], {}, [], []
        self.shown, self.approved = [], set()
        self.flights = []
        """The attempt and the number of each call that was started, and whose runner has not reported."""
        self.effects = Counter()
        """For each call, how many of its starts may have taken effect."""
        self.children = set()
        self.send("first", named=None)
        self.take_over()

    def commit(self, edit, attempt=None):
        """As the store does it: through JSON, and all or nothing."""
        task = Task.model_validate_json(self.task.model_dump_json())
        task.seq, task.attempt, task.text_from = self.task.seq, self.task.attempt, self.task.text_from
        task.calls = {n: Call.model_validate_json(c.model_dump_json()) for n, c in self.task.calls.items()}
        try:
            if attempt is not None:
                task.check_attempt(attempt)
            edit(task)
        except (Overtaken, InboxFull, AlreadyDecided):
            return False
        assert not self.entries.keys() & task.new_entries.keys(), "an entry was written twice"
        self.task = task
        self.events += task.new_events
        self.entries |= task.new_entries
        if task.status.request and task.status.request not in self.shown:
            self.shown.append(task.status.request)
        return True

    # The participant, and the world.

    @rule(text=st.sampled_from(["yes", "yes", "no", "yes, but less", "more"]), named=st.none() | picks)
    def send(self, text, named):
        showing, too_soon = self.task.status.request, self.task.replaced_at
        meant = one_of(self.shown, named) if named is not None and self.shown else None
        message = Incoming(text, {}, meant and {"request_id": meant.request_id, "text": text})
        if self.commit(lambda task: receive(task, message)):
            if not (showing or meant):
                self.unread.append(text)
            elif text == "yes" and (meant == showing if meant else not too_soon):
                self.approved.add(showing.request_id)

    @rule()
    def read_for_a_while(self):
        self.task.replaced_at = 0

    @rule(dice=st.integers(0, 5))
    def cancel(self, dice):
        if dice == 3:
            self.commit(Task.cancel)

    @rule()
    def take_over(self):
        assert self.commit(lambda task: progress.claim(task, "process"))

    # The runners.

    @precondition(lambda self: self.task.is_stepping)
    @rule(
        kinds=st.lists(st.sampled_from(KINDS), max_size=3),
        text=st.sampled_from(["an answer", "an answer", "other", ""]),
        meanwhile=st.sampled_from([None, None, "message", "takeover"]),
    )
    def step(self, kinds, text, meanwhile):
        attempt = self.task.attempt
        self.commit(lambda task: task.write("an ", append=False))
        if meanwhile == "message":
            self.send("meanwhile", named=None)
        elif meanwhile == "takeover":
            self.take_over()
        reply = Reply(text, tuple(ToolCall(kind, id="same") for kind in kinds))
        taken = self.commit(lambda task: progress.take_reply(task, reply, "an "), attempt)
        assert taken == (meanwhile != "takeover")
        self.told += [text] if taken and text else []

    @has_calls
    @rule(pick=picks)
    def advance(self, pick):
        call = one_of(self.task.open_calls, pick)
        number, kind = call.number, call.tool
        if kind == "pay_if_approved" and not call.request:
            request = Request("approval", "a", "May I?", str(number))
            self.commit(lambda task: progress.ask(task, number, request))
        elif call.sub_task:
            if call.response:
                self.commit(lambda task: progress.pass_responses(task, number, None))
        elif self.commit(lambda task: self.start(task.call(number), kind)):
            assert kind != "pay_if_approved" or str(number) in self.approved
            self.flights.append((self.task.attempt, number))
            self.effects[number] += 1

    def start(self, call, kind):
        call.start("fingerprint", call.key, repeatable=kind == "idempotent")
        if kind == "delegate":
            call.delegation = DelegationRecord(peer="peer", trace=TraceIds())

    @has_flights
    @rule(pick=picks, how=st.sampled_from(["ok", "ok", "error", "unknown", "unreached", "timed out"]))
    def report(self, pick, how):
        attempt, number = self.flights.pop(pick % len(self.flights))
        if how in ("error", "unreached"):
            self.effects[number] -= 1
        if how in ("unreached", "timed out"):
            self.commit(lambda task: task.call(number).fail(0, maybe_happened=how == "timed out"), attempt)
        elif how == "ok" and self.task.calls[number].tool == "delegate":
            self.see_child(number, None, attempt)
        else:
            late = not self.commit(lambda task: progress.finish_call(task, number, how, ""), attempt)
            if late and how == "ok" and self.commit(lambda task: progress.take_late_result(task, number, "")):
                entry = self.task.calls[number].entry
                assert "ok" in (entry.outcome, entry.settled)

    @has_calls
    @rule(pick=picks)
    def give_up(self, pick):
        """A denial, a refusal by a hook or a tool that is gone, for a call that its runner is not making."""
        call = one_of(self.task.open_calls, pick)
        if call.state is not CallState.RUNNING and not call.sub_task:
            self.commit(lambda task: progress.finish_call(task, call.number, "error", ""))

    @precondition(lambda self: self.children)
    @rule(pick=picks, news=st.sampled_from(["works", "asks", "asks", "ends"]))
    def visit_child(self, pick, news):
        number = one_of(sorted(self.children), pick)
        if self.task.calls[number].state is CallState.WITHDRAWING:
            assert self.commit(lambda task: task.call(number).close())
        elif news == "ends":
            assert self.commit(lambda task: progress.finish_call(task, number, "ok", ""))
        else:
            request = Request("approval", "peer", "May I?", f"{number}.{len(self.events)}")
            assert self.see_child(number, request if news == "asks" else None)
            return
        self.children.remove(number)

    def see_child(self, number, request, attempt=None):
        child = ChildSnapshot(SubTask(peer="peer", task_id="child", state="WORKING"), [], request, "")
        if seen := self.commit(lambda task: progress.follow_child(task, number, child), attempt):
            self.children.add(number)
        return seen

    # What must hold.

    @invariant()
    def states_follow_the_table_and_nothing_follows_the_end(self):
        state = State.SUBMITTED
        for seq, event in enumerate(self.events, 1):
            assert (event.seq, state.terminal) == (seq, False)
            if event.kind == "status":
                assert event.status.state in MOVES[state]
                state = event.status.state
        assert state == self.task.state

    @invariant()
    def the_stream_adds_up_to_the_answer(self):
        text = ""
        for event in self.events:
            if event.kind == "text":
                text = text * event.append + event.text
        if not self.task.state.terminal or self.task.state is State.COMPLETED:
            assert text == (self.task.status.text if self.task.state.terminal else "")

    @invariant()
    def nothing_that_was_said_is_lost(self):
        read = [entry for _, entry in sorted(self.entries.items()) if isinstance(entry, UserMessage)]
        assert [each.text for each in (*read, *self.task.inbox) if each.text != GO_ON] == self.unread
        assert self.task.state is not State.COMPLETED or not self.task.inbox
        statuses = [event.status for event in self.events if event.kind == "status"]
        history = iter(status.text for status in statuses if status.spoken or status.state.settled)
        assert all(text in history for text in self.told)

    @invariant()
    def every_call_gets_one_result_in_its_place(self):
        for call in self.task.calls.values():
            result = self.entries.get(call.position)
            if call.entry.outcome:
                assert isinstance(result, ToolResult)
                assert (result.call_id, result.outcome) == (call.tool_call.id, call.entry.outcome)
            else:
                assert not (result or self.task.state.terminal)
        assert len({call.tool_call.id for call in self.task.step_calls}) == len(self.task.step_calls)
        if self.task.is_stepping:
            assert sorted(self.entries) == list(range(self.task.transcript_length))

    @invariant()
    def no_effect_is_repeated_or_denied(self):
        for number, count in self.effects.items():
            call = self.task.calls[number]
            assert count <= 1 or call.tool == "idempotent"
            if count and not call.sub_task:
                assert call.entry.outcome in ("ok", "unknown") or (call.is_open and call.in_doubt)

    @invariant()
    def only_what_was_showing_is_approved_and_no_request_is_forgotten(self):
        calls = [call for call in self.task.open_calls if call.request]
        assert {c.request.request_id for c in calls if c.response and c.response.approved} <= self.approved
        assert (self.task.state is State.INPUT_REQUIRED) == (self.task.status.request is not None)
        if calls and not any(call.response for call in calls):
            assert self.task.status.request in [call.request for call in calls]

    @invariant()
    def no_child_is_forgotten_and_no_task_is_stuck(self):
        assert self.children <= {call.number for call in self.task.open_calls if call.delegation}
        waits_for_nobody = self.task.seconds_to_work() is None and not self.task.status.request
        assert self.task.is_over or self.children or not waits_for_nobody


TestLife = Life.TestCase
TestLife.settings = settings(
    max_examples=150, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
