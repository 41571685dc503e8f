"""Checks and times the CUDA build beside transformers, on random weights. It needs no network and no Rust.

  parity    logprobs and greedy tokens for each family, kind of weak model and quantization; the classifiers
  speed     the shape of Llama-2-7B, beside the memory limit
  wide      that shape with long prompts, and with --quant q8 and q4
  peer      ICD on that shape in transformers; with speed, how we compare
  training  `icd induce` on that shape
  tests     the Rust test executables given by --tests, then their `gpu` tests under compute-sanitizer

The server is $BINARY (default: target/release/icd), and reads its ICD_* variables as usual. Checkpoints take 17 GB
under $TMPDIR or --keep. The exit status is 1 if a section fails; a missed speed target is shown, but is no failure.
To try the script itself without a GPU: python -m benches.gpu --device cpu --small
"""
