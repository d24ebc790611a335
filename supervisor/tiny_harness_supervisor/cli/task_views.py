"""A task, or its chain, as plain text. People and models wrote it, so none is trusted with the terminal."""

import json
from collections.abc import Iterable, Iterator
from textwrap import indent

from tiny_harness.agent.tools.results import split_untrusted
from tiny_harness.operations.show import ShownCall, ShownTask
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.budget import as_dollars
from tiny_harness.task.files import Attachment
from tiny_harness.task.requests import spelled_out
from tiny_harness.task.transcript import Entry, Reply, Summary, ToolResult, Usage, UserMessage
from tiny_harness.task.waiting import moment
from tiny_harness_supervisor.cli.approval_views import print_audit_entry
from tiny_harness_supervisor.cli.tables import print_call_table
from tiny_harness_supervisor.cli.terminal import one_line, printable


def print_task(shown: ShownTask) -> None:
    fields = {
        "Task": shown.id,
        "Agent": shown.agent,
        "Context": str(shown.task.get("contextId")),
        "State": shown.state,
        "Updated": _time(shown.updated_at),
        "Reporter": shown.participant,
        "User": shown.user and shown.user.id,
        "Status": shown.status,
    }
    rare = {"Outcomes": ", ".join(shown.outcomes), "Retry of": shown.retry_of, "Retried": shown.retried_as}
    for name, value in (fields | {name: value for name, value in rare.items() if value}).items():
        print(f"{name:9} {one_line(value or '-')}")
    if shown.calls:
        print()
        print_call_table(shown.calls)
    for entry in shown.transcript:
        for heading, text in _passages(entry):
            # Indented, so that a line of the text cannot pass for a heading.
            print(f"\n{one_line(heading)}\n{indent(printable(text), '    ')}")
    for entry in shown.audit:
        print_audit_entry(entry)


def print_tree(shown: ShownTask) -> None:
    print(one_line(f"For {shown.user.id if shown.user else 'an anonymous user'}, {_time(shown.started_at)}"))
    print("\n".join(_task(shown)))


def spent(usage: Usage) -> str:
    if usage == Usage():
        return "no tokens were counted"
    known = f"over {as_dollars(usage.known_cost_usd)}" if usage.known_cost_usd else "no price"
    cost = known if usage.cost_usd is None else as_dollars(usage.cost_usd)
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, {cost}"


def _passages(entry: Entry) -> Iterator[tuple[str, str]]:
    match entry:
        case UserMessage():
            yield "participant", entry.text
        case Reply():
            if entry.text:
                yield "agent", entry.text
            yield from ((f"call {call.name}", call.arguments) for call in entry.calls)
        case ToolResult():
            yield f"result of {entry.name}: {entry.outcome}", entry.text
        case Summary():
            yield "summary", entry.text


def _task(shown: ShownTask) -> Iterator[str]:
    seconds = shown.updated_at - shown.started_at
    cost = f", {spent(shown.usage)}" if shown.usage != Usage() else ""
    yield one_line(f"{shown.agent} task {shown.id}: {shown.state}, {seconds:.1f} s{cost}")
    yield from _under(_inside(shown))
    if shown.retry:
        yield from _task(shown.retry)


def _inside(shown: ShownTask) -> Iterator[str]:
    calls = iter(shown.calls)
    if shown.retry_of:
        yield f"a retry of {shown.retry_of}"
    for entry in shown.transcript:
        match entry:
            case UserMessage():
                yield from _said("message", entry.text, entry.files)
            case Summary():
                yield from _said("summary", entry.text)
            case Reply():
                model = f"model {entry.source.model}" if entry.source else "model"
                yield from _said(
                    f"{model} ({spent(entry.usage)})" if entry.usage.total else model, entry.text
                )
                for _, call in zip(entry.calls, calls, strict=False):
                    yield from _call(call, [each for each in shown.audit if each.call == call.number])
            case ToolResult():
                pass
    if shown.status and shown.state != "COMPLETED":
        yield from _said("status", shown.status)
    yield from (line for entry in shown.audit if entry.call is None for line in _audited(entry))


def _call(call: ShownCall, audit: Iterable[AuditEntry]) -> Iterator[str]:
    outcome = call.outcome or call.state
    outcome += f", settled as {call.settled}" if call.settled else ""
    outcome += f", reused from {call.reused}" if call.reused else ""
    outcome += f", {call.ended_at - call.started_at:.1f} s" if call.ended_at else ""
    yield spelled_out(f"call {call.number} {call.tool} {call.arguments}: {outcome}")
    yield from _under(_of_call(call, audit))


def _of_call(call: ShownCall, audit: Iterable[AuditEntry]) -> Iterator[str]:
    if call.bound:
        yield spelled_out(f"bound: {json.dumps(call.bound, ensure_ascii=False)}")
    if call.outcome == "unknown":
        yield f"idempotency key: {call.key}"
    yield from (line for entry in audit for line in _audited(entry))
    if (child := call.sub_task) and child.shown:
        yield from _task(child.shown)
    elif child:
        yield one_line(
            f"{child.agent} task {child.task_id}: last seen {child.state}, and not in these stores"
        )
    is_shown = call.outcome == "ok" and child and child.shown  # It is the child's answer.
    for label, text in (("result", None if is_shown else call.result), ("later", call.late_result)):
        if text:
            yield from _said(label, "\n".join(filter(None, split_untrusted(text))))


def _audited(entry: AuditEntry) -> Iterator[str]:
    of = f" of {', '.join(entry.approvers)}" if entry.event == "requested" and entry.approvers else ""
    to = f" to {json.dumps(entry.arguments, ensure_ascii=False)}" if entry.event == "edited" else ""
    by = f" by {entry.by or f'the {entry.via}'}" if entry.via else ""
    subject = "approval " if entry.approval_id else ""
    label = spelled_out(f"{subject}{entry.event}{of}{to}{by} at {entry.at.isoformat(timespec='seconds')}")
    yield from _said(label, entry.text or "")


def _said(label: str, text: str, files: Iterable[Attachment] = ()) -> Iterator[str]:
    """Each further line of the text is marked, so that it cannot pass for a line of ours."""
    first, *rest = [*printable(text).splitlines(), *(file.label for file in files)] or [""]
    yield f"{one_line(label)}: {first}".removesuffix(": ")
    yield from (f"  > {line}".rstrip() for line in rest)


def _under(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _time(at: float) -> str:
    return moment(at).isoformat(timespec="seconds")
