"""The greedy rewriting of `icd detector synthesize`, by transformers' batched `generate` with a KV cache."""

from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, PreTrainedTokenizerFast, StoppingCriteriaList

# The decoder's start token, then BOS.
PRIMED = 2


class TorchRewriter:
    def __init__(self, name: str) -> None:
        # Obeys tokenizer.json, as we do, in whether a mask takes the space before it.
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(name, pad_token="<pad>")
        self.model: Any = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
        config = self.model.config
        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        # The checkpoint's own settings ask for beams and forbid repeats.
        self.model.generation_config = GenerationConfig(
            suppress_tokens=sorted(special - {config.eos_token_id}),
            use_cache=True,
            **{f"{role}_token_id": getattr(config, f"{role}_token_id") for role in ["decoder_start", "eos", "pad"]},
        )

    def rewrite(self, texts: list[str], batch_size: int) -> list[str]:
        """Texts of like length share a batch, so that little is padding and they end at about the same step."""
        inputs = self.tokenizer(texts).input_ids
        order = sorted(range(len(inputs)), key=lambda at: len(inputs[at]))
        rewrites: dict[int, str] = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            rewrites.update(zip(batch, self._generate([inputs[at] for at in batch]), strict=True))
        return [rewrites[at] for at in range(len(inputs))]

    @torch.inference_mode()
    def _generate(self, inputs: list[list[int]]) -> list[str]:
        config = self.model.config
        limits = torch.tensor([min(PRIMED + 2 * len(ids) + 8, config.max_position_embeddings) for ids in inputs])
        outputs = self.model.generate(
            **self.tokenizer.pad({"input_ids": inputs}, return_tensors="pt"),
            decoder_input_ids=torch.tensor([[config.decoder_start_token_id, config.bos_token_id]] * len(inputs)),
            max_length=int(limits.max()),
            stopping_criteria=StoppingCriteriaList([lambda ids, scores, **_: ids.shape[1] >= limits]),
        )
        return self.tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
