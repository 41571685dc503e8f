"""A seeded schemathesis run against the served specification."""

import subprocess
import sys
from urllib.request import urlopen

from scripts.server import serve
from tests.clients.common import API_KEY, tiny

EXCLUDED_CHECKS = [
    # A schema cannot state what depends on the model: its context length, its token ids, what its template allows.
    "positive_data_acceptance",
]


def test_schemathesis_finds_no_fault(tmp_path):
    # The context bounds answers that set no `max_tokens`.
    with serve(*tiny("qwen2"), "--api-key", API_KEY, "--max-context", "384") as server:
        # From a file, because schemathesis skips the route that it loads from.
        with urlopen(f"{server.url}/openapi.yaml") as response:
            (tmp_path / "openapi.yaml").write_bytes(response.read())
        options = {
            "--url": server.url,
            "--header": f"Authorization: Bearer {API_KEY}",
            "--checks": "all",
            "--exclude-checks": ",".join(EXCLUDED_CHECKS),
            "--seed": "1",
            "--max-examples": "200",
            "--generation-database": "none",
            "--request-timeout": "30",
        }
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            "openapi.yaml",
            "--no-shrink",
            "--continue-on-failure",
        ]
        command += [f"{name}={value}" for name, value in options.items()]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=180)
