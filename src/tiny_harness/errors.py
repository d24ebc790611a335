"""Errors whose message is written for the person who runs the agent: the cause, then the cure."""


class HarnessError(Exception):
    """An agent could not start or could not go on."""


class ConfigError(HarnessError):
    """The configuration is wrong. `problems` holds one line for each mistake."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def exit_code(error: BaseException) -> int:
    """2 tells a service manager that starting again will not help."""
    return 2 if isinstance(error, ConfigError) else 1


def root_cause(error: BaseException) -> BaseException:
    """The first real error inside the groups that task groups wrap around it."""
    match error:
        case BaseExceptionGroup(exceptions=[BaseException() as first, *_]):  # pyright: ignore[reportUnknownVariableType]
            return root_cause(first)
        case _:
            return error  # pyright: ignore[reportUnknownVariableType]
