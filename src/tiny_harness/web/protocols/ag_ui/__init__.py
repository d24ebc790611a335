"""AG-UI, where a thread is a conversation and a run is one turn of a task."""

from starlette.routing import Route

from tiny_harness.web.protocols import Protocol
from tiny_harness.web.protocols.ag_ui.routes import ag_ui

PROTOCOL = Protocol(
    "AG-UI", "/ag-ui", [Route("/ag-ui", ag_ui, methods=["POST"])], lambda cause: cause.response
)
