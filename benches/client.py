"""A blocking HTTP client, light enough to share the cores with the server that it measures."""

import json
import urllib.error
import urllib.request
from http.client import HTTPResponse
from typing import Any

TIMEOUT_SECONDS = 600
# The server is on loopback, so a proxy in the environment must not get its requests.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def send(url: str, body: dict[str, Any] | None = None) -> HTTPResponse:
    """Returns as soon as the headers arrive."""
    try:
        return OPENER.open(url, None if body is None else json.dumps(body).encode(), TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{url} answered {error.code}: {error.read().decode()}") from None


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    with send(url, body) as response:
        return json.load(response)


def metric(server_url: str, name: str) -> float:
    with send(f"{server_url}/metrics") as response:
        lines = response.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))
