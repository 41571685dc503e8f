"""Speed over HTTP on every path, beside native llama.cpp, other peers and the machine's limit.

Each row changes one thing about the default: SmolLM2-360M-Instruct at q8 with the bundled top-layer adapter, and one
client that streams a chat answer, sampled at temperature 1. Draft tokens are off, except in `drafts`. No prompt is
in the prefix cache, unless the row says so.

llama.cpp has no contrast, so its figure is half the rate of llama-batched-bench on twice the sequences, or its rate
on two checkpoints in turn. That leaves out HTTP, sampling and the adapter, which ours includes. Try both values of
--flash-attn, and report the one with which it is faster. `peers` adds llama.cpp and transformers in bf16, which
some processors run faster than 8 bits, and mistral.rs through our own `--engine`.

The limit is the lower of two rates: reading the weights and the KV cache once a step, and doing a step's arithmetic.
Bandwidth is probed beside each row, by a sum in PyTorch, unless --bandwidth gives it. `cargo bench --bench kernels`
prints what our kernels reach of both.
"""
