"""All that can go wrong with a request to another agent, as one error with one line that is fit to show."""

from collections.abc import Generator
from contextlib import contextmanager, suppress

import httpx
from a2a.client import A2AClientError
from a2a.utils.errors import A2AError, InternalError, MethodNotFoundError
from google.protobuf.json_format import ParseError

from tiny_harness.retry_after import retry_after


class PeerError(Exception):
    def __init__(
        self,
        message: str,
        *,
        transient: bool = False,
        maybe_delivered: bool = False,
        missing: bool = False,
        answer: A2AError | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.transient = transient
        """The agent is down, busy or out of reach."""
        self.maybe_delivered = maybe_delivered
        """It may have acted on the request."""
        self.missing = missing
        """Nothing is served at its address. A gateway says that too while the agent restarts."""
        self.answer, self.status, self.retry_after = answer, status, retry_after

    @property
    def is_final(self) -> bool:
        """Whether the request was refused, and would only be refused again."""
        return not (self.transient or self.maybe_delivered or self.missing)


class Unreadable(PeerError):
    """The agent answered, but with more than we will read."""

    def __init__(self, message: str) -> None:
        super().__init__(message, maybe_delivered=True)


@contextmanager
def explained(url: str) -> Generator[None]:
    """Turn the failures of a request to the agent at `url` into a PeerError."""
    try:
        yield
    except (
        A2AError,
        httpx.HTTPError,
        httpx.InvalidURL,
        TimeoutError,
        ValueError,
        ParseError,
        RecursionError,
    ) as error:
        raise _explain(url, error) from None


def _explain(url: str, error: Exception) -> PeerError:
    cause = error.__cause__ if isinstance(error.__cause__, httpx.HTTPError) else error
    detail = _line(str(cause)) or type(cause).__name__
    # The SDK reports any 404 of the HTTP+JSON binding as an unknown method.
    is_vague = isinstance(error, MethodNotFoundError) and cause is not error
    if isinstance(error, A2AError) and not (is_vague or isinstance(error, A2AClientError | InternalError)):
        return PeerError(f"{url}: {_line(error.message)}", answer=error)
    match cause:
        case httpx.HTTPStatusError():
            return _refusal(url, cause.response)
        case httpx.TooManyRedirects():
            return PeerError(f"{url} redirects without end")
        case httpx.ReadError() | httpx.WriteError() | httpx.RemoteProtocolError():
            text = f"The connection to {url} broke. The agent stopped, or the message is over its size limit"
            return PeerError(text, transient=True, maybe_delivered=True)
        case httpx.ConnectError() | httpx.ConnectTimeout():
            return PeerError(f"Cannot reach {url}: {detail}. Check that it is running", transient=True)
        case httpx.TransportError() | TimeoutError():
            return PeerError(f"No answer from {url}: {detail}", transient=True, maybe_delivered=True)
        case _:
            return PeerError(f"{url}: {detail}", maybe_delivered=True)


def _refusal(url: str, response: httpx.Response) -> PeerError:
    status = response.status_code
    text = f"{url} answered {status} {response.reason_phrase}".strip()
    with suppress(ValueError, RecursionError):
        match response.json():
            case {"error": {"message": str(reason)} | str(reason)} | {"detail": str(reason)}:
                text += f": {_line(reason)}"
            case _:
                pass
    if response.has_redirect_location:
        text += f", which leads to {_line(response.headers['location'])}"
    return PeerError(
        text,
        transient=status in (408, 429, 502, 503, 504),
        maybe_delivered=status == 303 or (status >= 500 and status != 503),
        missing=status in (404, 410),
        status=status,
        retry_after=retry_after(response.headers),
    )


def _line(text: str) -> str:
    return " ".join(text[:300].split()).rstrip(".")
