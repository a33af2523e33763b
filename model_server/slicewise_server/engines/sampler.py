"""Drawing tokens. Each sequence has its own random numbers, so its text does not depend on its company."""

from collections import Counter
from collections.abc import Sequence

import torch

from slicewise_server.options import Options

BROKEN = -1


class Sampler:
    def __init__(self, options: Options, prompt: Sequence[int], choice: int, device: torch.device) -> None:
        self._options = options
        self._drawn = Counter[int]()
        self._prompt = set(prompt) if options.repetition_penalty != 1 else set()
        self._random = torch.Generator(device)
        self._random.manual_seed(self._random.seed() if options.seed is None else (options.seed + choice) % 2**63)
        is_penalised = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        self.takes_the_likeliest = options.is_greedy and not (is_penalised or options.logit_bias)

    def draw(self, logits: torch.Tensor) -> int:
        options, logits = self._options, self._adjusted(logits.clone())
        if options.is_greedy:
            token = int(logits.argmax())
        else:
            chances = ((logits - logits.max()) / options.temperature).softmax(-1)
            if options.top_k > 0 or options.top_p < 1 or options.min_p:
                ranked, order = chances.topk(min(options.top_k, len(chances)) if options.top_k > 0 else len(chances))
                ranked = ranked / ranked.sum()
                is_out = (ranked.cumsum(-1) - ranked >= max(options.top_p, 1e-9)) | (ranked < options.min_p * ranked[0])
                token = int(order[torch.multinomial(ranked.masked_fill(is_out, 0), 1, generator=self._random)])
            else:
                token = int(torch.multinomial(chances, 1, generator=self._random))
        self._drawn[token] += 1
        return token

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        options = self._options
        if options.repetition_penalty != 1:
            seen = list(self._prompt | self._drawn.keys())
            logits[seen] = torch.where(
                logits[seen] > 0, logits[seen] / options.repetition_penalty, logits[seen] * options.repetition_penalty
            )
        if self._drawn and (options.presence_penalty or options.frequency_penalty):
            counts = logits.new_tensor(list(self._drawn.values()))
            logits[list(self._drawn)] -= options.presence_penalty + options.frequency_penalty * counts
        if options.logit_bias:
            logits[list(options.logit_bias)] += logits.new_tensor(list(options.logit_bias.values()))
        return logits


def draw(logits: torch.Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """BROKEN for a row that is not numbers."""
    peaks, likeliest = logits.max(-1)
    return [
        BROKEN if not is_sound else token if sampler.takes_the_likeliest else sampler.draw(row)
        for row, sampler, token, is_sound in zip(
            logits, samplers, likeliest.tolist(), peaks.isfinite().tolist(), strict=True
        )
    ]
