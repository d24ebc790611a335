"""Agent Plugins folders. A bad manifest is an error; any other bad part is reported and skipped alone."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tiny_harness.agent.plugins.files import explain, inside, read_json, read_text
from tiny_harness.agent.plugins.manifests import Manifest, server_entries, server_settings
from tiny_harness.agent.plugins.skills import Skill, read_skill
from tiny_harness.config.settings import McpSettings, Settings
from tiny_harness.errors import ConfigError
from tiny_harness.telemetry.logs import get_logger

logger = get_logger(__name__)

# Parts that plugins made for other clients often have. Their authors would expect them to work.
_UNSUPPORTED = (".mcp.json", "agents", "commands", "hooks")


@dataclass
class PluginFolder:
    name: str
    root: Path
    servers: dict[str, McpSettings] = field(default_factory=dict[str, McpSettings])
    skills: list[Skill] = field(default_factory=list[Skill])
    prompts: list[str] = field(default_factory=list[str])


def read_plugin_folders(settings: Settings, data: Path) -> list[PluginFolder]:
    """Reads the agent's plugins. Each one that launches a server gets a folder of its own under `data`."""
    folders: dict[str, PluginFolder] = {}
    skill_names: set[str] = set()
    label, problems = settings.label_of("plugins"), list[str]()
    for path in settings.plugin_folders:
        try:
            manifest = Manifest.model_validate(read_json(path, "plugin.json"))
        except (OSError, ValueError) as error:
            problems.append(f"{label}: {path} has no valid plugin.json: {explain(error).rstrip('.')}.")
            continue
        if manifest.name in folders:
            problems.append(f"{label}: two plugins are named {manifest.name}. Remove one of them.")
            continue
        plugin = folders[manifest.name] = PluginFolder(manifest.name, path.resolve())
        for key in manifest.ignored:
            _report(plugin, f'"{key}" in plugin.json', "it is not part of Agent Plugins 1.0.0")
        _read_servers(plugin, (data / plugin.name).resolve())
        _read_skills(plugin, skill_names)
        _read_prompts(plugin)
        for name in _UNSUPPORTED:
            if (plugin.root / name).exists():
                _report(plugin, name, "only mcp.json, skills and prompts are loaded")
    if problems:
        raise ConfigError(*problems)
    return list(folders.values())


def _read_servers(plugin: PluginFolder, data: Path) -> None:
    if not _present(plugin.root / "mcp.json"):
        return
    with _or_skip(plugin, "mcp.json"):
        for name, entry in server_entries(read_json(plugin.root, "mcp.json")).items():
            with _or_skip(plugin, f"the MCP server {name}"):
                plugin.servers[name] = server_settings(entry, plugin.root, data)


def _read_skills(plugin: PluginFolder, taken: set[str]) -> None:
    for folder in _entries(plugin, Path("skills")):
        with _or_skip(plugin, folder):
            skill = read_skill(plugin.root, folder)
            if skill.name in taken:
                raise ValueError("an earlier plugin has a skill of that name")
            taken.add(skill.name)
            plugin.skills.append(skill)


def _read_prompts(plugin: PluginFolder) -> None:
    extensions = sorted(Path(folder.name) for folder in plugin.root.glob("*.tiny-harness"))
    for parent in [Path(), *extensions]:
        for file in _entries(plugin, parent / "prompts"):
            with _or_skip(plugin, file):
                if file.suffix.lower() != ".md":
                    raise ValueError("a prompt must be a .md file")
                plugin.prompts.append(read_text(plugin.root, file).strip())
    for extension in extensions:
        for entry in _entries(plugin, extension):
            if entry.name != "prompts":
                _report(plugin, entry, "only prompts are loaded from this folder")


def _entries(plugin: PluginFolder, folder: Path) -> list[Path]:
    """What is in one of the plugin's folders, by name, without hidden files."""
    if _present(plugin.root / folder):
        with _or_skip(plugin, folder):
            names = sorted(entry.name for entry in inside(plugin.root, folder).iterdir())
            return [folder / name for name in names if not name.startswith(".")]
    return []


def _present(path: Path) -> bool:
    return path.is_symlink() or path.exists()


@contextmanager
def _or_skip(plugin: PluginFolder, part: str | Path) -> Generator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        _report(plugin, part, explain(error))


def _report(plugin: PluginFolder, part: str | Path, reason: str) -> None:
    logger.warning("plugin %s: %s is skipped: %s", plugin.name, part, reason)
