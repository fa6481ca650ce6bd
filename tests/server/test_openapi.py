"""schemathesis makes requests from the OpenAPI document, and checks the answers against it."""

import re
import subprocess
import sys
from typing import get_args

import pytest
from anyio.from_thread import start_blocking_portal

from runtime.server.api import Routes
from runtime.testing import ScriptedModel
from tests.server.kit import serving

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]
# Half of the requests name a turn that exists, so that they get past the 404.
CONFIG = """
[dictionaries]
names = { values = ["chat"] }
numbers = { values = [1] }
words = { values = ["Hi"] }

[parameters]
"path.conversation" = { dictionary = "names", probability = 0.5 }
"query.q" = { dictionary = "words", probability = 0.5 }
"path.number" = { dictionary = "numbers", probability = 0.5 }
"""


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_schemathesis_finds_no_500_and_no_answer_that_the_document_lacks(tmp_path, sqlite):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    options = {"storage": sqlite, "tune": lambda agent, sampling: agent, "routes": get_args(Routes)}
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(serving(ScriptedModel(), **options)) as server,
    ):
        portal.call(server.session("chat").send, "Hi")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += [
            "-H",
            "Authorization: Bearer ann",
            "--checks",
            ",".join(CHECKS),
            "--phases",
            "fuzzing",
        ]
        command += ["--exclude-path-regex", "/(feed|changes)$"]  # Their answers never end.
        command += ["--max-examples", "20", "--seed", "1", "--no-color"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"Selected: ([1-9]\d+)/\d+\s+Tested: \1\b", run.stdout), run.stdout
