"""The parts of the terminal chat. Every text from an agent passes through `printable` and is never markup."""

from collections.abc import Sequence
from typing import ClassVar

from a2a import types as a2a
from markdown_it import MarkdownIt
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalScroll, VerticalGroup
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Footer, Input, Markdown, OptionList, Static

from tiny_harness import wire
from tiny_harness.task.requests import Request, Response
from tiny_harness_supervisor.chat.turn import ChatTurn, describe, words_of
from tiny_harness_supervisor.cli.terminal import printable

_MARKS = {
    None: ("○", "dim"),
    "ok": ("✓", "green"),
    "error": ("✗", "red"),
    "denied": ("✗", "dim"),
    "unknown": ("?", "bold reverse yellow"),
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


class TurnView(VerticalGroup):
    """One task: what was asked, what was done, and what came back."""

    def __init__(self, turn: ChatTurn) -> None:
        super().__init__()
        self.turn = turn
        self._asked, self._steps = Static(classes="said"), Static()
        self._exchange, self._files, self._status = Static(), Static(), Static()
        self._start_shown_of: Request | None = None
        self._answer = Markdown(parser_factory=lambda: MarkdownIt("gfm-like", {"html": False}))

    def compose(self) -> ComposeResult:
        yield from (self._asked, self._steps, self._exchange, self._answer, self._files, self._status)

    async def show(self) -> None:
        turn = self.turn
        first, *later = turn.task.history or [a2a.Message()]
        steps = [
            Text.assemble(
                "  " * depth,
                _MARKS["denied" if step.cause else step.outcome],
                " ",
                plain(describe(step), _style(step.outcome)),
            )
            for depth, step in turn.steps
        ]
        exchange = [
            plain(f"> {words_of(message)}", "bold") if by_user else plain(words_of(message), "dim")
            for message in later
            if (by_user := message.role == a2a.Role.ROLE_USER)
            or not (message == turn.task.status.message or _is_wait(message))
        ]
        _fill(self._asked, [plain(words_of(first))])
        _fill(self._steps, steps)
        _fill(self._exchange, exchange)
        _fill(self._files, [plain(wire.text_of([part]), "cyan") for part in turn.files])
        _fill(self._status, [plain(self._status_text())])
        self._status.set_classes("waiting" if turn.waiting else turn.state.lower())

        answer, shown = printable(turn.answer), self._answer.source
        if turn.typed_answer:  # Indented, so that it is shown as code and not read as Markdown.
            answer = f"    {answer}"
        self._answer.display = bool(answer)
        if not answer.startswith(shown):
            await self._answer.update(answer)
        elif answer != shown:
            await self._answer.append(answer[len(shown) :])

    def reveal_request(self, pane: Widget) -> bool:
        """Scroll to it, and say so, unless it is in view. Of a tall one, show the start and then the end."""
        place, window = self._status.region, pane.region
        is_tall = place.height > window.height
        above, below = window.y - place.y, place.bottom - window.bottom
        needs_start = self._start_shown_of != self.turn.request if is_tall else above > 0
        self._start_shown_of = self.turn.request
        if needs_start or place.bottom <= window.y:
            pane.scroll_relative(y=-above, animate=False)
        elif below > 0:
            pane.scroll_relative(y=below, animate=False)
        else:
            return False
        return True

    def _status_text(self) -> str:
        turn = self.turn
        if turn.running:
            return "Reconnecting…" if turn.reconnecting else turn.status_text or "Working…"
        if turn.state == "COMPLETED":
            return ""
        return turn.status_text or turn.state.replace("_", " ").capitalize()


def _is_wait(message: a2a.Message) -> bool:
    return wire.find_data(wire.WAITING, message.parts, "type") is not None


def _style(outcome: str | None) -> str:
    return "bold yellow" if outcome == "unknown" else "dim"


def _fill(widget: Static, lines: Sequence[Text]) -> None:
    widget.update(text := Text("\n").join(lines))
    widget.display = bool(text)


class Choice(Button):
    def __init__(self, label: str, response: Response) -> None:
        super().__init__(plain(label), variant="primary" if response.approved else "default", compact=True)
        self.response = response


class Choices(HorizontalScroll, can_focus=False):
    """The buttons of the request that is showing."""

    _request: Request | None = None

    async def show(self, request: Request | None) -> None:
        if request == self._request:
            return
        self._request = request
        await self.remove_children()
        if request and request.type == "approval":
            await self.mount(
                Choice("Approve", Response(approved=True, request_id=request.request_id)),
                Choice("Deny", Response(approved=False, request_id=request.request_id)),
            )
        elif request:
            await self.mount_all(
                Choice(o, Response(o, request_id=request.request_id)) for o in request.options
            )


class Picker(ModalScreen[int | None]):
    """Returns the index of the chosen (name, detail) row, or None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Back")]

    def __init__(self, heading: str, rows: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._heading, self._rows = heading, rows

    def compose(self) -> ComposeResult:
        options = OptionList(
            *(Text.assemble(plain(name, "bold"), "\n", plain(detail, "dim")) for name, detail in self._rows)
        )
        options.border_title = self._heading
        yield options
        yield Footer()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)


class PathPrompt(ModalScreen[str | None]):
    """Returns the path that was typed, or None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Back")]

    def __init__(self, heading: str, value: str = "") -> None:
        super().__init__()
        self._input = Input(value)
        self._input.border_title = heading

    def compose(self) -> ComposeResult:
        yield from (self._input, Footer())

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.dismiss(event.value.strip().strip("'\""))  # A terminal quotes a file that is dropped on it.
