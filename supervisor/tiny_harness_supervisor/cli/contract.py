"""`tiny-harness contract`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tiny_harness_supervisor.cli.terminal import printable


def contract(
    files: Annotated[list[Path], Parameter(name="FILE", help="Agent files, or folders of them.")],
    /,
    *,
    brief: bool = False,
    observed: Path | None = None,
) -> None:
    """Print which agents the files declare, and each one's tools, delegations and approval rules.

    MCP servers are launched for a moment to list their tools. No model is called, so no model key is needed.

    ```
    tiny-harness contract *.toml
    tiny-harness contract *.toml --brief --observed traces.jsonl
    ```

    Parameters
    ----------
    brief
        Print text for people instead of JSON.
    observed
        A trace_file of these agents. Adds which of them ran, and any tool used outside the declaration.
    """
    import anyio

    from tiny_harness_supervisor import trace_file
    from tiny_harness_supervisor.contract import compare, declare, describe
    from tiny_harness_supervisor.plan import load_files

    agents = load_files(files, require_secrets=False)
    activity = trace_file.read_activity(observed) if observed else None
    result = anyio.run(declare, agents)
    if activity is not None:
        result.observed = compare(result.workers, activity)
    if brief:
        print(printable(describe(result)))
    else:
        print(result.model_dump_json(indent=2, exclude_none=True, ensure_ascii=True))
