"""Answer tokens a second: `icd serve` over HTTP against llama.cpp running two sequences a request.

llama.cpp has no contrastive decoding, so its figure is half the rate of `llama-batched-bench` on twice the sequences.
That leaves out HTTP, sampling and the adapter, which ours includes. Both sides hold 8-bit weights.

  decode        from when the last client has its first token, to the end
  with prefill  from the first request, to the end; the peer prefills both sequences

The peer must be built for this processor: packaged builds may lack AVX2, and run several times slower.
In a checkout of https://github.com/ggml-org/llama.cpp:

  cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
  cmake --build build --target llama-batched-bench --parallel
  pip install -r requirements/requirements-convert_hf_to_gguf.txt
  hf download HuggingFaceTB/SmolLM2-360M-Instruct --local-dir SmolLM2-360M-Instruct
  python convert_hf_to_gguf.py SmolLM2-360M-Instruct --outtype q8_0 --outfile 360m-q8_0.gguf

Try both values of --flash-attn, and report the one with which the peer is faster.
"""

import argparse
import json
import math
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from benches.client import call, metric, send
from benches.rounds import Figures, alternate, argument_parser, positive, print_table
from scripts.server import serve

TOPICS = [
    "the printing press",
    "the steam engine",
    "the Roman roads",
    "the Silk Road",
    "the electric telegraph",
    "the Panama Canal",
    "the first vaccines",
    "the magnetic compass",
]
PROMPT = (
    "Write a long and detailed history of {}, with the names of the people who took part, "
    "the places where they worked, and the dates that matter."
)
GENERATED = "icd_generated_tokens_total"
# llama.cpp pads each sequence's context to a multiple of this.
CONTEXT_STEP = 256

# A route, and the fields of a request to it.
Ask = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Run:
    decode: float
    with_prefill: float
    prompt_tokens: int

    def figures(self, clients: int, mode: str) -> Figures:
        name = f"{mode}, {clients} client{'s' * (clients > 1)}"
        return {f"{name}, decode (tokens/s)": self.decode, f"{name}, with prefill (tokens/s)": self.with_prefill}


def ask_history(client: int) -> Ask:
    messages = [{"role": "user", "content": PROMPT.format(TOPICS[client % len(TOPICS)])}]
    return "/v1/chat/completions", {"messages": messages}


def request(url: str, ask: Ask, tokens: int, contrast: bool) -> HTTPResponse:
    route, fields = ask
    body = fields | {
        "max_tokens": tokens,
        "ignore_eos": True,
        "contrast": contrast,
        # The peer shares no prefix, so we may not either.
        "cache_salt": uuid.uuid4().hex,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return send(url + route, body)


def finish(stream: HTTPResponse, tokens: int) -> int:
    """Reads an answer to its end, and returns the length of its prompt."""
    with stream:
        *events, last = stream.read().decode().strip().split("\n\n")
    if last != "data: [DONE]":
        raise SystemExit(f"an answer failed: {last}")
    usage = json.loads(events[-1].removeprefix("data: "))["usage"]
    if usage["completion_tokens"] != tokens or usage["prompt_tokens_details"]["cached_tokens"]:
        raise SystemExit(f"an answer was cut short, or its prompt was cached: {usage}")
    return usage["prompt_tokens"]


def run_ours(url: str, clients: int, tokens: int, contrast: bool, ask: Callable[[int], Ask] = ask_history) -> Run:
    """`ask` gives each client's route and prompt."""
    generated_at_end = metric(url, GENERATED) + clients * tokens
    start = time.perf_counter()
    streams = [request(url, ask(client), tokens, contrast) for client in range(clients)]
    for stream in streams:
        stream.readline()
    prefilled = time.perf_counter()
    # Early clients decode while later ones prefill, and a token need not make a chunk, so the server counts.
    left = generated_at_end - metric(url, GENERATED)
    prompts = [finish(stream, tokens) for stream in streams]
    end = time.perf_counter()
    return Run(left / (end - prefilled), clients * tokens / (end - start), round(sum(prompts) / clients))


def run_peer(args: argparse.Namespace, clients: int, prompt_tokens: int) -> Run:
    sequences = 2 * clients
    flags = {
        "--model": args.gguf,
        "--threads": args.threads,
        "--flash-attn": args.flash_attn,
        "--ctx-size": sequences * CONTEXT_STEP * math.ceil((prompt_tokens + args.tokens) / CONTEXT_STEP),
        "-npp": prompt_tokens,
        "-ntg": args.tokens,
        "-npl": sequences,
        "--output-format": "jsonl",
    }
    command = [args.llama_bench, *(str(part) for flag in flags.items() for part in flag)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not results:
        raise SystemExit(f"{args.llama_bench} gave no result:\n{done.stderr[-2000:]}")
    answered = clients * args.tokens
    return Run(answered / results[0]["t_tg"], answered / results[0]["t"], prompt_tokens)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--llama-bench", type=Path, required=True, metavar="PATH", help="llama-batched-bench")
    parser.add_argument("--gguf", type=Path, required=True, metavar="PATH", help="the default model in Q8_0")
    parser.add_argument("--flash-attn", choices=["on", "off"], default="on", help="for the peer (default: %(default)s)")
    parser.add_argument("--weak-adapter", metavar="DIR", help="default: the server's own weak model")
    parser.add_argument("--tokens", type=positive, default=128, help="in each answer (default: %(default)s)")
    parser.add_argument("--clients", type=positive, nargs="+", default=[1, 8], help="default: 1 8")
    args = parser.parse_args()
    threads = ["--threads", str(args.threads)]
    weak = ["--weak-adapter", args.weak_adapter] if args.weak_adapter else []

    with serve(*threads, "--quant", "q8", *weak) as server:
        # Also warms the server up.
        prompt_tokens = run_ours(server.url, max(args.clients), 2, contrast=True).prompt_tokens

        def icd() -> Figures:
            figures: Figures = {}
            for mode, contrast in [("contrast", True), ("plain", False)]:
                for clients in args.clients:
                    figures |= run_ours(server.url, clients, args.tokens, contrast).figures(clients, mode)
            return figures

        def llama_cpp() -> Figures:
            figures: Figures = {}
            for clients in args.clients:
                figures |= run_peer(args, clients, prompt_tokens).figures(clients, "contrast")
            return figures

        ours, theirs = alternate(args.rounds, icd, llama_cpp)

    def start_up() -> Figures:
        start = time.perf_counter()
        with serve(*threads) as server:
            call(f"{server.url}/ready")
            seconds = time.perf_counter() - start
            resident = metric(server.url, "process_resident_memory_bytes")
        return {"default server, time to ready (s)": seconds, "default server, idle memory (MiB)": resident / 2**20}

    ours |= alternate(args.rounds, start_up)[0]
    print(f"{prompt_tokens} prompt tokens, {args.tokens} answer tokens, {args.threads} threads,", end=" ")
    print(f"{args.rounds} rounds; the peer's flash attention is {args.flash_attn}\n")
    print_table(ours, theirs, "llama.cpp")


if __name__ == "__main__":
    main()
