import os

import pytest

from tests.clients.common import GREEDY

# These libraries otherwise call home, some of them on import.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(params=[{"contrast": False}, {"contrast_alpha": 0.01, "contrast_beta": 0.5}], ids=["off", "strong"])
def contrasted(request, client):
    """Contrast fields, and the text that only they give."""
    default, changed = (
        client.chat.completions.create(**GREEDY, extra_body=fields).choices[0].message.content
        for fields in ({}, request.param)
    )
    assert changed != default
    return request.param, changed
