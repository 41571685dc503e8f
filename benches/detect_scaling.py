"""How the time of a grounded /v1/detect grows with its source, and what a second text against that source costs."""

import time
import uuid
from pathlib import Path

from benches.client import call
from benches.rounds import argument_parser
from scripts.server import serve

USUAL_CHARACTERS = 2000
TEXTS = ["The council approved the plan on Monday.", "Nobody was hurt in the fire."]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--source", type=Path, required=True, metavar="FILE", help="20,000 characters or more of prose")
    arguments = parser.parse_args()
    prose = arguments.source.read_text()
    with serve("--threads", str(arguments.threads)) as server:
        for scale in [1, 10] * arguments.rounds:
            request = {"source": prose[: scale * USUAL_CHARACTERS], "cache_salt": uuid.uuid4().hex}
            for state, text in zip(["cold", "warm"], TEXTS, strict=True):
                started = time.perf_counter()
                usage = call(f"{server.url}/v1/detect", request | {"text": text})["usage"]
                print(f"{usage['prompt_tokens']:5} tokens, {state}: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
