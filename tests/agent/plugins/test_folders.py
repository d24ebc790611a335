import json

import pytest

from tests.support.tools import MCP_SERVER, STDIO, offered, skill, use_tool, write_plugin
from tiny_harness.agent.tools.tool import ToolError
from tiny_harness.agent.tools.toolbox import open_toolbox
from tiny_harness.config import Settings
from tiny_harness.errors import ConfigError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my plugin é"


@pytest.fixture
def load(tmp_path, root):
    return lambda **more: open_toolbox(
        Settings(**{"plugins": [root], "state_dir": tmp_path / "state", **more})
    )


async def test_a_plugins_server_gets_its_folders_and_a_bad_neighbour_costs_it_nothing(root, load, tmp_path):
    env = {"PLACES": "${PLUGIN_ROOT}|${PLUGIN_DATA}|${HOME}"}
    server = {
        "type": "stdio",
        "command": "python",
        "args": [MCP_SERVER],
        "env": env,
        "cwd": "${PLUGIN_DATA}/w",
    }
    write_plugin(root, servers={"bad": {"command": "python"}, "shop": server})
    async with load(agent={"id": "desk"}) as toolbox:
        about = json.loads(await use_tool(toolbox, "about"))
    data = tmp_path / "state/plugins/desk/kit"
    assert about["env"]["PLACES"] == f"{root}|{data}|${{HOME}}"
    assert (about["env"]["PLUGIN_ROOT"], about["env"]["PLUGIN_DATA"]) == (str(root), str(data))
    assert about["cwd"] == str(data / "w")


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"type": "sse", "url": "http://127.0.0.1:1/sse"}, "'sse'"),
        ({"type": "stdio", "command": "x", "url": "y"}, "url: Extra inputs"),
        ({"type": "stdio", "command": "../x"}, "begins with ./"),
        ({"type": "stdio", "command": "./../x"}, "leads outside"),
        ({"type": "stdio", "command": "python server.py"}, "one program"),
        ({"type": "stdio", "command": "x", "cwd": "data"}, "cwd must begin"),
        ({"type": "stdio", "command": "x", "cwd": "${PLUGIN_DATA}/.."}, "leads outside"),
        ({"type": "stdio", "command": "x", "env": {"PLUGIN_DATA": "/"}}, "must not set"),
        ({"type": "streamable-http", "url": "ftp://127.0.0.1:1/"}, "must be https"),
        ({"type": "streamable-http", "url": "http://me@127.0.0.1:1/"}, "no user name"),
        ({"type": "streamable-http", "url": "http://127.0.0.1:1/", "headers": {"A": "1", "a": "2"}}, "twice"),
    ],
)
async def test_an_invalid_server_is_reported_and_skipped_alone(root, load, caplog, server, cause):
    write_plugin(root, skill("pack"), servers={"odd": server})
    async with load() as toolbox:
        assert offered(toolbox) == ["load_skill", "read_skill_file"]
    [message] = caplog.messages
    assert message.startswith("plugin kit: the MCP server odd is skipped") and cause in message


async def test_a_skill_is_listed_at_first_and_loaded_on_demand_whatever_allow_says(root, load):
    files = skill("pack", "Packs a parcel.", "Use two boxes.") | {"skills/pack/notes/sizes.md": "S, M, L"}
    write_plugin(root, files)
    (root / "skills/pack/manifest").symlink_to(root / "plugin.json")
    async with load(tools={"allow": []}) as toolbox:
        assert "- pack: Packs a parcel." in toolbox.instructions and "boxes" not in toolbox.instructions
        body = await use_tool(toolbox, "load_skill", name="pack")
        assert body.startswith("Use two boxes.") and "notes/sizes.md" in body
        assert await use_tool(toolbox, "read_skill_file", name="pack", path="notes/sizes.md") == "S, M, L"
        for path in ("../../plugin.json", str(root / "plugin.json"), "manifest", "notes", "\0"):
            with pytest.raises(ToolError, match="cannot be read"):
                await use_tool(toolbox, "read_skill_file", name="pack", path=path)
        with pytest.raises(ToolError, match="The skills are: pack"):
            await use_tool(toolbox, "load_skill", name="unpack")


async def test_files_saved_on_windows_load_like_clean_ones(root, load):
    write_plugin(
        root, skill("pack", "Emballe un colis é.") | {"prompts/tone.md": "Be kind.\nBe brief.\n"}, {}
    )
    async with load() as clean:
        pass
    for file in [path for path in root.rglob("*") if path.is_file()]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    async with load() as toolbox:
        assert toolbox.instructions == clean.instructions
        assert await use_tool(toolbox, "load_skill", name="pack") == "Do it well."


async def test_prompts_extend_the_instructions_in_name_order(root, load):
    files = {
        "prompts/2.md": "Second.",
        "prompts/1.md": "First.",
        "com.example.tiny-harness/prompts/0.md": "Third.",
        "com.example.other/prompts/0.md": "For another client.",
    }
    write_plugin(root, files)
    async with load() as toolbox:
        assert toolbox.instructions == "First.\n\nSecond.\n\nThird."
        assert offered(toolbox) == []


async def test_nothing_is_skipped_silently(root, load, caplog, tmp_path):
    files = {
        **skill("good"),
        **skill("Bad-Name"),
        **skill("blank", '""'),
        **skill("yaml", "a: b: c"),
        "skills/moved/SKILL.md": "---\nname: other\ndescription: x\n---\n",
        "skills/bare/SKILL.md": "No front matter.",
        "skills/lower/skill.txt": "",
        "prompts/notes.txt": "",
        "prompts/latin.md": b"caf\xe9",
        "prompts/huge.md": "x" * 2_000_000,
        "hooks/hooks.json": "{}",
        "mcp.json": "{",
    }
    write_plugin(root, files, colour="red")
    (tmp_path / "outside.md").write_text("Outside.")
    (root / "prompts/link.md").symlink_to(tmp_path / "outside.md")
    async with load() as toolbox:
        assert toolbox.instructions.splitlines()[1:] == ["- good: Explains a thing."]
    skipped = {
        message.removeprefix("plugin kit: ").partition(" is skipped: ")[0] for message in caplog.messages
    }
    assert skipped == {
        *(f"skills/{name}" for name in ("Bad-Name", "blank", "yaml", "moved", "bare", "lower")),
        *(f"prompts/{name}" for name in ("notes.txt", "latin.md", "huge.md", "link.md")),
        *("hooks", "mcp.json", '"colour" in plugin.json'),
    }


@pytest.mark.parametrize(
    "manifest", [{"name": "a--b"}, {"name": "../up"}, {"$schema": "2.0"}, {"version": 1}]
)
async def test_an_invalid_manifest_is_an_error_that_names_the_field(root, load, manifest):
    write_plugin(root, **manifest)
    with pytest.raises(ConfigError) as raised:
        async with load():
            pass
    assert f"has no valid plugin.json: {next(iter(manifest))}:" in str(raised.value)


async def test_two_servers_of_one_name_are_refused(root, load):
    write_plugin(root, servers={"shop": {"type": "stdio", **STDIO}})
    with pytest.raises(ConfigError, match="the plugin kit has an MCP server named shop"):
        async with load(mcp={"shop": STDIO}):
            pass


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"name": "kit",\n}', "comma"),
        ('// A kit.\n{"name": "kit"}', "cannot have comments (at line 1, column 1). The line is: // A kit"),
        ('{"name":\u00a0"kit"}', "U+00A0 (no-break space)"),
        ("\n", "the file is empty"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
async def test_a_slip_in_a_json_file_is_named(root, load, text, cause):
    write_plugin(root, {"plugin.json": text})
    with pytest.raises(ConfigError) as raised:
        async with load():
            pass
    assert cause in str(raised.value).partition("plugin.json")[2]
