"""The tables that say which calls need approval, and how approvers hear of them."""

import hashlib
from typing import Self

from pydantic import model_validator

from tiny_harness.config.section import Section
from tiny_harness.config.values import ObjectName, People, Seconds, Text, Url, Variable


class ApprovalRule(Section):
    tool: Text
    """A glob of the tools that the rule is for. It may name a delegation, such as `ask_payouts`."""
    when: ObjectName | None = None
    """A function that takes a `ToolUse`. The rule matches unless it returns `False`."""
    by: People | None = None
    """The people who may decide. By default it is the task's user."""
    editable: tuple[Text, ...] = ()
    """The arguments that an approver may change."""
    only_lower: tuple[Text, ...] = ()
    """Those of `editable` that are numbers which an approver may only lower, to no less than 0."""
    expires: Seconds | None = None
    """How long the request stays open. After that it counts as denied."""

    @model_validator(mode="after")
    def _lowered_ones_are_editable(self) -> Self:
        if missing := [name for name in self.only_lower if name not in self.editable]:
            raise ValueError(f'has "{missing[0]}" in only_lower, and not in editable. Add it there.')
        return self

    @property
    def digest(self) -> str:
        """Without `when`, whose path may differ between machines."""
        return hashlib.sha256(self.model_dump_json(exclude={"when"}).encode()).hexdigest()[:16]


class ApprovalSettings(Section):
    webhook: Url | None = None
    """A URL that gets a signed POST for each new request of a rule with `by`."""
    secret_env: Variable | None = None
    """The variable that holds the secret that signs the webhook's posts."""

    @model_validator(mode="after")
    def _signed(self) -> Self:
        if bool(self.webhook) != bool(self.secret_env):
            raise ValueError("needs both webhook and secret_env, or neither.")
        return self
