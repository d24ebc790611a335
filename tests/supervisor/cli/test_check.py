import json

from tests.support.process import run_command
from tests.support.tools import plain_server, write_plugin

MODEL = '[openai]\nmodel = "m"\nbase_url = "http://127.0.0.1:1/v1"\n'


def test_check_shows_what_each_agent_would_skip(tmp_path):
    desktop_entry = {"command": "npx", "args": ["shop"]}
    write_plugin(tmp_path / "pasted", {"mcp.json": json.dumps({"mcpServers": {"shop": desktop_entry}})})
    write_plugin(tmp_path / "fenced", {"mcp.json": "```json\n{}\n```"}, name="fenced")
    odd = plain_server(tools=[{"name": "lookup", "inputSchema": {"type": "string"}}])
    odd = {"type": "stdio", "command": "python", "args": odd["args"]}
    write_plugin(tmp_path / "mixed", servers={"shop": desktop_entry, "odd": odd})
    for name, plugins in {"a": ["pasted", "fenced"], "b": ["mixed"], "c": []}.items():
        (tmp_path / f"{name}.toml").write_text(f'plugins = {plugins}\n[agent]\nid = "{name}"\n{MODEL}')

    result = run_command("check", "a.toml", "b.toml", "c.toml", cwd=tmp_path)

    pasted, fenced, entry, tool, *verdicts = result.stdout.splitlines()
    assert pasted.startswith('a.toml: warning: plugin kit: mcp.json is skipped: it has no "$schema"')
    assert "under [mcp]" in pasted
    assert "Markdown fence" in fenced
    assert entry == 'b.toml: warning: plugin kit: the MCP server shop is skipped: it needs "type": "stdio"'
    assert tool.startswith("b.toml: warning: MCP server odd: the tool lookup is skipped")
    assert verdicts == [
        "a.toml: ok (a), with 2 warnings",
        "b.toml: ok (b), with 2 warnings",
        "c.toml: ok (c)",
    ]
    assert (result.returncode, result.stderr) == (0, "")
