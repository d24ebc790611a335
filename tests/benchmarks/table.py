"""The printed table. It goes to the real stdout, because the processes' logs are captured from the other."""

import sys


def heading():
    _row("Measure", "Ours", "Against", "Ratio", "Target", "Result")
    _row(*["---"] * 6)


def ratio(measure, ours, base, unit, *, at_most=None, at_least=None):
    """A figure whose target is a multiple of `base`."""
    target, result = _judge(ours / base, "", at_most, at_least)
    _row(measure, _amount(ours, unit), _amount(base, unit), f"{ours / base:.2f}", target, result)


def figure(measure, ours, unit, *, at_most=None, at_least=None):
    """A figure whose target is in its own unit."""
    _row(measure, _amount(ours, unit), "", "", *_judge(ours, f" {unit}", at_most, at_least))


def note(text):
    """What is behind a line. It goes to stderr, so that stdout is only the table."""
    print(f"    {text}", file=sys.stderr, flush=True)


def _judge(value, unit, at_most, at_least):
    if at_most is not None:
        return f"at most {at_most}{unit}", "met" if value <= at_most else "**missed**"
    if at_least is not None:
        return f"at least {at_least}{unit}", "met" if value >= at_least else "**missed**"
    return "", "not compared"


def _amount(value, unit):
    return f"{value:.{2 if abs(value) < 10 else 1}f} {unit}"


def _row(*cells):
    print(f"| {' | '.join(cells)} |", file=sys.__stdout__, flush=True)
