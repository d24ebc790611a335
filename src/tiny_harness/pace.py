"""How often streamed text is read and stored. Both stretch as more answers stream on the event loop."""

from collections.abc import Generator
from contextlib import contextmanager

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 0.25
_SECONDS_PER_STREAM = 0.002

_streams: set[object] = set()


@contextmanager
def streaming() -> Generator[None]:
    _streams.add(stream := object())
    try:
        yield
    finally:
        _streams.remove(stream)


def batch_seconds() -> float:
    """Between two commits of text."""
    return min(max(_SHORTEST_SECONDS, len(_streams) * _SECONDS_PER_STREAM), _LONGEST_SECONDS)


def read_seconds() -> float:
    """Between two reads of a model's socket. With few streams there is no pause."""
    return batch_seconds() - _SHORTEST_SECONDS
