"""The names of what jobs measure. Those that a row can show are its unit too."""

DECODE = "answer tokens/s"
PREFILL = "prompt tokens/s"
STEP = "ms a step"
PAUSE = "ms"
SECONDS = "s"
MEMORY = "MiB"

CHECKSUM = "checksum of the answers"
REPEATS = "share of repeated phrases"
