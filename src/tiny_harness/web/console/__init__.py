"""Serves the web console's files. It sends as any A2A client does, and reads through `routes`."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from tiny_harness.errors import ConfigError

_BUILT_IN = Path(__file__).parent.with_name("static")

# Trusted Types with no policy makes the browser refuse innerHTML and its kin, so text cannot become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def console_routes(ui_dir: Path | None = None) -> list[Route]:
    """The routes under `/ui`. The files of `ui_dir` replace the built-in console and its content policy."""
    if ui_dir is not None and not ui_dir.is_dir():
        raise ConfigError(f"[server] ui_dir: {ui_dir} is not a folder. Name the one that holds index.html.")
    files = StaticFiles(directory=ui_dir or _BUILT_IN, html=True)
    headers = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
    if ui_dir is None:
        headers["Content-Security-Policy"] = _POLICY

    async def console(request: Request) -> Response:
        # Relative, so that it holds under a prefix that a proxy has stripped.
        return RedirectResponse("ui/")

    async def console_file(request: Request) -> Response:
        response = await files.get_response(request.path_params["path"], request.scope)
        response.headers.update(headers)
        return response

    return [Route("/ui", console), Route("/ui/{path:path}", console_file)]
