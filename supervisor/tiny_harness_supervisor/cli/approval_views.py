"""Approvals and audit entries as plain text. Nothing is cut or dropped, since a decision rests on it."""

import json
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime

from tiny_harness.task.approvals import Approval
from tiny_harness.task.audit import AuditEntry
from tiny_harness.task.requests import spelled_out
from tiny_harness.task.transcript import JsonObject


def print_approvals(approvals: Sequence[Approval]) -> None:
    if not approvals:
        print("Nothing waits for approval.", file=sys.stderr)
        return
    print("\n\n".join(map(_approval, approvals)))


def print_audit_entry(entry: AuditEntry) -> None:
    by = f" by {entry.by}" if entry.by else ""
    found = {True: "It happened", False: "It did not happen", None: None}[entry.happened]
    fields = {
        "At": _time(entry.at),
        "Call": entry.tool and _call(entry.tool, entry.arguments),
        "Found": found
        and f"{found}, says the {'operator' if entry.via in ('command', 'route') else entry.via}.",
        "Text": entry.text,
    }
    print("\n" + _block(f"audit: {entry.event}{by}", fields))


def _approval(approval: Approval) -> str:
    fields = {
        "WARNING": approval.warning,
        "Call": _call(approval.tool, approval.arguments),
        "Files": ", ".join(file.name for file in approval.files),
        "User": approval.user or "anonymous",
        "Agent": approval.agent,
        "Task": approval.task_id,
        "Approvers": "the user" if approval.by is None else ", ".join(approval.by) or "nobody",
        "Editable": ", ".join(approval.editable),
        "Only lower": ", ".join(approval.only_lower),
        "Asked": _time(approval.asked_at),
        "Expires": approval.expires_at and _time(approval.expires_at),
    }
    return _block(approval.id, fields)


def _block(heading: str, fields: Mapping[str, str | None]) -> str:
    lines = [heading, *(f"    {name:10} {value}" for name, value in fields.items() if value)]
    return "\n".join(map(spelled_out, lines))


def _call(tool: str, arguments: JsonObject) -> str:
    return f"{tool} {json.dumps(arguments, ensure_ascii=False, sort_keys=True)}"


def _time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds")
