"""The perplexity of GGUF files through `icd serve` with contrast off, beside llama-perplexity's.

Both sides read llama.cpp's tokens in the same chunks, and score the second half of each. Fails if they differ by 1%.
"""

import argparse
import math
import re
import statistics
import struct
import tempfile
from pathlib import Path

from gguf import GGUFReader

from benches import llama_cpp
from benches.client import call
from benches.prose import prose
from benches.rounds import positive, print_markdown
from scripts.server import serve

CHUNK = 512
FIRST_SCORED = CHUNK // 2 + 1
TOLERANCE = 0.01
# How llama-perplexity's file of logits starts: a mark, the chunk's size, the vocabulary's, and the number of chunks.
HEADER = struct.Struct("=8s3i")


def run_peer(args: argparse.Namespace, gguf: Path) -> tuple[float, list[list[int]]]:
    """Its perplexity, and the chunks of tokens that it cut the text into."""
    with tempfile.TemporaryDirectory() as folder:
        text, logits = Path(folder, "text"), Path(folder, "logits")
        text.write_text(args.text.read_text(encoding="utf-8-sig") if args.text else prose(), encoding="utf-8")
        flags = {
            "--model": gguf,
            "--file": text,
            "--ctx-size": CHUNK,
            "--batch-size": CHUNK,
            "--chunks": args.chunks,
            "--threads": args.threads,
            "--save-all-logits": logits,
        }
        output = llama_cpp.run(args.llama_cpp, "llama-perplexity", flags)
        if not (found := re.search(r"PPL = ([\d.]+)", output)):
            raise SystemExit(f"llama-perplexity gave no result:\n{output[-500:]}")
        with logits.open("rb") as saved:
            *_, count = HEADER.unpack(saved.read(HEADER.size))
            return float(found[1]), [list(struct.unpack(f"={CHUNK}i", saved.read(4 * CHUNK))) for _ in range(count)]


def as_read(gguf: Path, chunks: list[list[int]]) -> list[list[int]]:
    """If its tokenizer starts a text with BOS, llama-perplexity writes that over each chunk's first token."""
    bos = GGUFReader(gguf).get_field("tokenizer.ggml.bos_token_id")
    first = chunks[0][0]
    return [[first, *chunk[1:]] for chunk in chunks] if bos and bos.contents() == first else chunks


def our_logprobs(gguf: Path, chunks: list[list[int]], threads: int) -> list[float]:
    body = {"echo": True, "logprobs": 0, "max_tokens": 0, "contrast": False}
    with serve("--model", gguf, "--threads", str(threads)) as server:
        answers = [call(f"{server.url}/v1/completions", body | {"prompt": chunk}) for chunk in chunks]
    return [value for answer in answers for value in answer["choices"][0]["logprobs"]["token_logprobs"][FIRST_SCORED:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ggufs", type=Path, nargs="+", metavar="GGUF")
    llama_cpp.add_checkout_flag(parser, required=True)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the passages in data/")
    parser.add_argument("--chunks", type=positive, default=8, help=f"of {CHUNK} tokens (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=2, help="threads for each side (default: %(default)s)")
    args = parser.parse_args()
    rows, gaps = [["File", "Scored tokens", "icd", "llama.cpp", "Difference"]], []
    for gguf in args.ggufs:
        theirs, chunks = run_peer(args, gguf)
        logprobs = our_logprobs(gguf, as_read(gguf, chunks), args.threads)
        ours = math.exp(-statistics.mean(logprobs))
        gaps.append(ours / theirs - 1)
        rows.append([gguf.name, f"{len(logprobs):,}", f"{ours:.3f}", f"{theirs:.3f}", f"{gaps[-1]:+.2%}"])
    print_markdown(rows)
    if not all(abs(gap) <= TOLERANCE for gap in gaps):
        raise SystemExit(f"that is over the tolerance of {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
