import os
import subprocess
from pathlib import Path

from tests.clients.common import API_KEY, MODEL


def test_the_node_sdk(server):
    """Runs node/sdk.test.js, which needs `npm ci` in its folder."""
    env = os.environ | {"SERVER_URL": server.url, "SERVER_KEY": API_KEY, "SERVER_MODEL": MODEL}
    command = ["node", "--test", "--test-reporter=spec", "sdk.test.js"]
    subprocess.run(command, cwd=Path(__file__).parent / "node", env=env, check=True, timeout=120)
