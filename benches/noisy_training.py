"""Whether a detector's labels improve training on noisy targets, by held-out loss and BLEU.

Rows are JSONL with `source` and `target`. There are two corpora with the same sources. In one, half of the targets get
a span of another's. In the other, a teacher that was fine-tuned on other, clean pairs writes them. On each, the model
is fine-tuned on everything, on the rows that pass a filter, and with the truncated loss, from the detector's labels
alone. Epochs are equal, so filtering also takes fewer steps. Intervals cover the choice of held-out pairs, but not the
seed of training. Run the same command again to resume.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from benches.command import run
from benches.held_out import measure, print_scores, write_answers
from benches.noisy_pairs import noisy_corpus, short_pairs
from benches.peft_training import Example, encode_turns
from benches.rounds import positive
from benches.rows import Row, read_rows, write_rows
from scripts.server import Server, serve

BASELINE = "everything"
# Room for an answer that is longer than any target.
TOKENS_A_WORD = 3


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.flags = {"model": args.model, "threads": args.threads}
        self.max_tokens = TOKENS_A_WORD * args.max_words
        excluded = {row["source"] for path in args.exclude for row in read_rows(path)}
        pairs = short_pairs(read_rows(args.data), args.max_words, excluded)
        if len(pairs) < (needed := args.held_out + args.train + args.teacher):
            raise SystemExit(f"{args.data} has {len(pairs)} short pairs to use, of the {needed} needed")
        chosen = random.Random(args.seed).sample(pairs, needed)
        self.held_out, rest = chosen[: args.held_out], chosen[args.held_out :]
        self.training, self.clean = rest[: args.train], rest[args.train :]

    def stage(self, name: str, make: Callable[[Path], object]) -> Path:
        """Makes a file or folder once. It takes its name only when it is whole."""
        path = self.args.work / name
        if not path.exists():
            print(f"making {path}", file=sys.stderr)
            make(unfinished := path.with_name(f"unfinished-{name}"))
            unfinished.rename(path)
        return path

    def rows(self, name: str, make: Callable[[], list[Row]]) -> Path:
        return self.stage(f"{name}.jsonl", lambda out: write_rows(out, make()))

    def examples(self, pairs: list[Row]) -> list[Example]:
        turns = [(f"{self.args.instruction}\n\n{pair['source']}", pair["target"]) for pair in pairs]
        return encode_turns(self.args.model, turns)

    def served(self, adapter: Path | None) -> AbstractContextManager[Server]:
        adapted = ["--adapter", str(adapter)] if adapter else []
        return serve("--model", self.args.model, "--threads", str(self.args.threads), *adapted)

    def finetune(self, name: str, data: Path, ignore_spans: bool = True) -> Path:
        recipe = {flag: getattr(self.args, flag) for flag in ["instruction", "layers", "epochs"]} | self.flags
        return self.stage(name, lambda out: run("finetune", data=data, out=out, ignore_spans=ignore_spans, **recipe))

    def scores(self, adapter: Path | None) -> list[Row]:
        def make() -> list[Row]:
            targets = [pair["target"] for pair in self.held_out]
            with self.served(adapter) as server:
                return measure(server.url, self.examples(self.held_out), targets, self.max_tokens)

        return list(read_rows(self.rows(f"{adapter.name if adapter else 'untrained'}-scores", make)))

    def teacher(self) -> Path:
        rows = [{"source": pair["source"], "text": pair["target"]} for pair in self.clean]
        return self.finetune("teacher", self.rows("clean", lambda: rows))

    def written_corpus(self) -> list[Row]:
        with self.served(self.teacher()) as server:
            texts = write_answers(server.url, self.examples(self.training), self.max_tokens)
        return [{"source": p["source"], "text": text} for p, text in zip(self.training, texts, strict=True) if text]

    def detect(self, name: str, corpus: Path, **filters: object) -> Path:
        flags = {"detector": self.args.detector} | filters | self.flags
        return self.stage(f"{name}.jsonl", lambda out: run("detect", corpus, out=out, **flags))

    def compare(self, title: str, corpus: Path) -> None:
        name, total = corpus.stem, len(list(read_rows(corpus)))
        rule = {"best": max(1, total // 2)} if self.args.max_share is None else {"max_share": self.args.max_share}
        labelled, kept = self.detect(f"{name}-labelled", corpus), self.detect(f"{name}-kept", corpus, **rule)
        adapters = {
            "nothing": None,
            "other, clean pairs (the teacher)": self.teacher(),
            BASELINE: self.finetune(f"{name}-everything", labelled),
            "filtered rows": self.finetune(f"{name}-filtered", kept),
            "everything, truncated loss": self.finetune(f"{name}-truncated", labelled, ignore_spans=False),
        }
        systems = {system: self.scores(adapter) for system, adapter in adapters.items()}
        print(f"\n## {title}\n\nAll: {describe(labelled)}. Filtered: {describe(kept)}.\n")
        print_scores(systems, BASELINE)

    def detector_report(self, corpus: Path) -> str:
        def make(out: Path) -> None:
            report = run("eval", "detect", data=corpus, detector=self.args.detector, **self.flags)
            out.write_text(report, encoding="utf-8")

        return self.stage(f"{corpus.stem}-detection.txt", make).read_text(encoding="utf-8")


def describe(path: Path) -> str:
    rows = list(read_rows(path))
    flagged = sum(span["end"] - span["start"] for row in rows for span in row["spans"])
    summary = f"{len(rows)} rows, {flagged / sum(len(row['text']) for row in rows):.1%} of characters flagged"
    injected = sum(bool(row.get("input_spans")) for row in rows)
    return f"{summary}, {injected} rows with an injected span" if "input_spans" in rows[0] else summary


def claim_folder(args: argparse.Namespace) -> None:
    """Stages are found by name alone, so a folder must not mix two sets of flags."""
    settings = {name: value for name, value in vars(args).items() if name not in ["work", "threads"]}
    file, text = args.work / "settings.json", json.dumps(settings, default=str, indent=2)
    args.work.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        file.write_text(text)
    elif file.read_text() != text:
        raise SystemExit(f"{file} has other settings: use them, or another --work")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FILE")
    parser.add_argument("--detector", required=True, metavar="ID|DIR")
    parser.add_argument("--work", type=Path, required=True, metavar="DIR", help="keeps each stage's output")
    parser.add_argument(
        "--exclude", type=Path, nargs="+", default=[], metavar="FILE", help="rows that the detector was trained on"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--instruction", default="Translate into English.", help="default: %(default)s")
    parser.add_argument("--layers", metavar="N|all", help="top layers to adapt (default: that of `icd finetune`)")
    parser.add_argument("--max-share", type=float, help="the filter's limit (default: keep the best half of the rows)")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the noise (default: %(default)s)")
    for name, default, meaning in [
        ("train", 320, "pairs in each corpus"),
        ("teacher", 320, "clean pairs for the teacher"),
        ("held-out", 100, "pairs to score on"),
        ("max-words", 20, "in a target"),
        ("epochs", 2, "in each fine-tuning"),
        ("threads", 2, "for each command"),
    ]:
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    study = Study(args)
    claim_folder(args)
    print(f"{args.model}, {args.epochs} epochs, {args.held_out} held-out pairs. Loss is in nats a token.")
    noisy = study.rows("noisy", lambda: noisy_corpus(study.training, random.Random(args.seed)))
    study.compare("A noisy corpus", noisy)
    print(f"\nThe detector against the injected spans:\n\n{study.detector_report(noisy)}")
    study.compare("Self-training", study.rows("written", study.written_corpus))


if __name__ == "__main__":
    main()
