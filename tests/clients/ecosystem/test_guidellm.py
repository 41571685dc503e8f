import json
import subprocess
import sys

import pytest

from tests.clients.common import API_KEY, MODEL, MODELS

REQUESTS = 6
OUTPUT_TOKENS = 16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_short_benchmark_counts_every_token(server, tmp_path, route):
    report = tmp_path / "report.json"
    options = [
        f"--backend=kind=openai_http,target={server.url},model={MODEL},api_key={API_KEY},request_format={route}",
        f"--tokenizer=kind=huggingface_auto,model={MODELS / 'qwen2'}",
        f"--data=kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}",
        "--profile=kind=synchronous",
        f"--constraint=kind=max_requests,count={REQUESTS}",
        f"--output=kind=json,path={report}",
        "--disable-progress",
    ]
    subprocess.run([sys.executable, "-m", "guidellm", "run", *options], cwd=tmp_path, check=True, timeout=180)
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [OUTPUT_TOKENS] * REQUESTS
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
