"""Files for tests, and a model that makes the call that the last message spells out."""

import base64
import json
import random

from tests.support.models import last_results
from tiny_harness import File, ToolCall
from tiny_harness.testing import ScriptedModel

PHOTO = File("dent.jpg", b"\xff\xd8\xff" + random.Random(1).randbytes(3000))
REPORT = File("report.csv", "item,cost\ndoor,450 €\n".encode())
ACCEPTS = {"accepts": ["image/*", "application/pdf", "text/csv"]}


def obedient():
    def obey(request):
        if results := last_results(request):
            return " | ".join(results)
        name, _, arguments = request.messages[-1].text.partition(" ")
        return ToolCall(name, arguments) if arguments.startswith("{") else "Seen."

    return ScriptedModel(obey)


def order(name, /, **arguments):
    return f"{name} {json.dumps(arguments)}"


def encoded(file):
    return base64.b64encode(file.data).decode()
