"""What the client tests share. The tiny models write noise, so tests compare one answer with another."""

from typing import Literal

from pydantic import BaseModel

from scripts.server import ROOT

API_KEY = "test-key"
MODEL = "tiny"
MODELS = ROOT / "tests/fixtures/models"
MESSAGES = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": MODEL, "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 24}
# Room for a grammar to reach its end.
ROOMY = GREEDY | {"max_completion_tokens": 150}


class Weather(BaseModel):
    """Look up the weather."""

    # Few values, so that even random weights finish the object.
    city: Literal["Paris", "東京"]
    celsius: bool


def tiny(family):
    return "--model", MODELS / family, "--served-model-name", MODEL, "--threads", "1"


def client_options(server):
    # A retry would hide a failure.
    return {"base_url": f"{server.url}/v1", "api_key": API_KEY, "max_retries": 0, "timeout": 60}
