import pytest
from openai import OpenAI

from scripts.server import serve
from tests.clients.common import API_KEY, client_options, tiny


@pytest.fixture(scope="session")
def server():
    with serve(*tiny("qwen2"), "--api-key", API_KEY) as server:
        yield server


@pytest.fixture
def client(server):
    with OpenAI(**client_options(server)) as client:
        yield client
