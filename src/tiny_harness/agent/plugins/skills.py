"""Agent Skills: names and descriptions are in the prompt, and the rest is loaded on demand."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, Field

from tiny_harness.agent.plugins.files import explain, inside, read_text
from tiny_harness.agent.tools.functions import function_tool
from tiny_harness.agent.tools.results import capped
from tiny_harness.agent.tools.tool import Tool, ToolError
from tiny_harness.concurrency import Threads

_SKILL_FILE = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_MAX_LISTED_FILES = 100


class _FrontMatter(BaseModel):
    name: str = Field(max_length=64, pattern=r"^[\p{Ll}\p{Lo}\d]+(-[\p{Ll}\p{Lo}\d]+)*$")
    description: str = Field(max_length=1024, pattern=r"\S")


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    folder: Path


def read_skill(root: Path, folder: Path) -> Skill:
    """The skill in `folder` of the plugin at `root`. Raises ValueError if it is not a valid one."""
    import yaml  # Only an agent with skills loads it.

    parts = _SKILL_FILE.match(read_text(root, folder / "SKILL.md"))
    if parts is None:
        raise ValueError("SKILL.md must begin with YAML front matter between two lines of ---")
    try:
        # The base loader leaves every value a string, so a skill may be named 2024 or no.
        front = _FrontMatter.model_validate(yaml.load(parts[1], Loader=yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise ValueError(f"its front matter is not valid YAML: {error}") from None
    if front.name != folder.name:
        raise ValueError(f'its name is "{front.name}", and must be the same as its folder\'s')
    return Skill(front.name, " ".join(front.description.split()), parts[2].strip(), inside(root, folder))


def skill_instructions(skills: Sequence[Skill]) -> str:
    if not skills:
        return ""
    lines = [f"- {skill.name}: {skill.description}" for skill in skills]
    return "\n".join(["When one of these skills fits the task, call load_skill and follow it:", *lines])


def skill_tools(skills: Sequence[Skill], threads: Threads, max_bytes: int) -> list[Tool]:
    by_name = {skill.name: skill for skill in skills}

    def named(name: str) -> Skill:
        if name not in by_name:
            raise ToolError(f"There is no such skill. The skills are: {', '.join(by_name)}.")
        return by_name[name]

    def load_skill(name: str) -> str:
        """Load a skill's instructions."""
        skill = named(name)
        files = (path.relative_to(skill.folder) for path in skill.folder.rglob("*") if path.is_file())
        others = sorted(islice((str(path) for path in files if path != Path("SKILL.md")), _MAX_LISTED_FILES))
        listing = f"\n\nFiles for read_skill_file: {', '.join(others)}" if others else ""
        return capped(skill.body + listing, max_bytes)

    def read_skill_file(name: str, path: str) -> str:
        """Read a file of the named skill, by the path that its instructions give."""
        try:
            return capped(read_text(named(name).folder, path), max_bytes)
        except (OSError, ValueError) as error:
            raise ToolError(f"It cannot be read: {explain(error)}.") from None

    loaders = (load_skill, read_skill_file) if skills else ()
    return [replace(function_tool(loader, threads), idempotent=True, trusted=True) for loader in loaders]
