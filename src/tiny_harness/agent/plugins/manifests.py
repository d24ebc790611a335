"""`plugin.json` and `mcp.json`, as Agent Plugins 1.0.0 defines them."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter

from tiny_harness.agent.plugins.files import inside
from tiny_harness.config.addresses import is_loopback
from tiny_harness.config.settings import McpSettings

_MCP_SCHEMA = "https://agent-plugins.org/schemas/1.0.0/mcp.schema.json"


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Author(_Closed):
    name: str = ""
    email: str = ""
    url: str = ""


class Manifest(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: Literal["https://agent-plugins.org/schemas/1.0.0/plugin.schema.json"] = Field(alias="$schema")
    name: str = Field(max_length=64, pattern=r"^[a-z0-9]+((-(\.-)*\.?|\.(-\.)*-?)[a-z0-9]+)*$")
    version: str = ""
    description: str = ""
    author: _Author = _Author()
    homepage: str = ""
    repository: str = ""
    license: str = ""
    keywords: list[str] = []
    extensions: JsonValue = {}

    @property
    def ignored(self) -> list[str]:
        return [*(self.model_extra or ()), *([] if isinstance(self.extensions, dict) else ["extensions"])]


class _ServerList(_Closed):
    format: Literal["https://agent-plugins.org/schemas/1.0.0/mcp.schema.json"] = Field(alias="$schema")
    servers: dict[str, JsonValue] = Field(alias="mcpServers")
    """Each entry is validated alone, so that a bad one does not cost the others."""


class _Stdio(_Closed):
    type: Literal["stdio"]
    command: str = Field(min_length=1)
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "./"


class _Http(_Closed):
    type: Literal["streamable-http"]
    url: str
    headers: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")],
        Annotated[str, Field(pattern=r"^[\t\x20-\x7e]*$")],
    ] = {}


_SERVER = TypeAdapter[_Stdio | _Http](Annotated[_Stdio | _Http, Field(discriminator="type")])


def server_entries(document: JsonValue) -> dict[str, JsonValue]:
    """The servers in an `mcp.json`, by name. Raises ValueError if the file as a whole is invalid."""
    if isinstance(document, dict) and "$schema" not in document:
        raise ValueError(
            f'it has no "$schema", like the files of other clients. Add "$schema": "{_MCP_SCHEMA}" and a '
            '"type" for each server, or declare the servers under [mcp] in the agent\'s file'
        )
    return _ServerList.model_validate(document).servers


def server_settings(entry: JsonValue, root: Path, data: Path) -> McpSettings:
    """An entry of `mcpServers` in the form of an `[mcp.*]` table. Raises ValueError if it is invalid."""
    if isinstance(entry, dict) and entry.get("type") not in ("stdio", "streamable-http"):
        if entry.get("type") == "sse":
            raise ValueError("its type 'sse' is the deprecated HTTP+SSE transport, which is not supported")
        needed = "streamable-http" if "url" in entry else "stdio"
        raise ValueError(f'it needs "type": "{needed}"')
    server = _SERVER.validate_python(entry)
    return _stdio(server, root, data) if isinstance(server, _Stdio) else _http(server)


def _stdio(server: _Stdio, root: Path, data: Path) -> McpSettings:
    places = {"PLUGIN_ROOT": str(root), "PLUGIN_DATA": str(data)}

    def expand(text: str) -> str:
        return re.sub(r"\$\{(PLUGIN_ROOT|PLUGIN_DATA)\}", lambda found: places[found[1]], text)

    if places.keys() & server.env.keys():
        raise ValueError("env must not set PLUGIN_ROOT or PLUGIN_DATA")
    command = server.command
    if command.startswith("./"):
        inside(root, command)
        command = str(root / command)
    elif re.search(r"[/\s]", command):
        raise ValueError("command must be one program's name, or a path that begins with ./")
    if not re.match(r"\./|\$\{PLUGIN_(ROOT|DATA)\}(/|$)", server.cwd):
        raise ValueError("cwd must begin with ./, ${PLUGIN_ROOT} or ${PLUGIN_DATA}")
    in_data = server.cwd.startswith("${PLUGIN_DATA}")
    cwd = inside(data if in_data else root, expand(server.cwd))
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    if in_data:
        cwd.mkdir(parents=True, exist_ok=True)
    env = {name: expand(value) for name, value in server.env.items()} | places
    return McpSettings(command=command, args=tuple(map(expand, server.args)), env=env, cwd=cwd)


def _http(server: _Http) -> McpSettings:
    url = urlsplit(server.url)
    if not url.hostname or "@" in url.netloc or "#" in server.url:
        raise ValueError("url must be absolute, with no user name and no fragment")
    if url.scheme != "https" and not (url.scheme == "http" and is_loopback(url.hostname)):
        raise ValueError("url must be https, unless its host is loopback")
    if len({name.lower() for name in server.headers}) < len(server.headers):
        raise ValueError("headers names one header twice")
    return McpSettings(url=server.url, headers=server.headers)
