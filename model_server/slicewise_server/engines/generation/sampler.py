"""Drawing a token for every row of a step at once, without the host waiting for the device.

A row's random numbers depend only on its seed and its length, so its text does not depend on the other rows.
"""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch

from slicewise_server.engines.generation.batch import to_device
from slicewise_server.options import Options
from slicewise_server.step import BROKEN, Draw

# With top_p at 0, the likeliest token is still kept. At 1 all are, however their sum is rounded.
_LEAST_TOP_P = 1e-9
_NO_TOP_P = 2.0


class Sampler:
    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._device = device
        self._vocabulary = vocabulary
        self._ranks = torch.arange(vocabulary, device=device)
        even_numbers = 2 * np.random.default_rng(0).integers(-(2**30), 2**30, vocabulary, np.int32)
        self._token_keys = torch.from_numpy(even_numbers).to(device)

    def draw(
        self, logits: torch.Tensor, draws: Sequence[Draw], token_table: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A token for each row, or BROKEN. It may overwrite `logits`. `token_table` resolves pending tokens."""
        options = [draw.options for draw in draws]
        if all(each.is_greedy and not (each.has_penalties or each.logit_bias) for each in options):
            peaks, tokens = logits.max(-1)
            return tokens.masked_fill_(~peaks.isfinite(), BROKEN)

        table = self._tensor(np.array([self._numbers(each) for each in options], np.float32).T[:, :, None])
        temperature, top_k, top_p, min_p, repetition, frequency, presence = table.unbind()
        logits = logits.float()
        if any(each.has_penalties for each in options):
            self._penalise(logits, draws, token_table, repetition, frequency, presence)
        if any(each.logit_bias for each in options):
            self._add_bias(logits, options)
        probabilities = logits.div_(temperature).softmax(-1)
        if any(each.top_k > 0 or each.top_p < 1 for each in options):
            self._keep_top(probabilities, top_k, top_p)
        if any(each.min_p for each in options):
            probabilities.mul_(probabilities >= min_p * probabilities.amax(-1, keepdim=True))
        # Divide each probability by an exponential variate, and the largest quotient has the wanted distribution.
        # Unlike a walk along the cumulative sum, that seldom changes its choice when the logits are rounded otherwise.
        scores, tokens = probabilities.div_(self._negated_exponentials(draws)).min(-1)
        return tokens.masked_fill_(scores.isnan(), BROKEN)

    def _numbers(self, options: Options) -> tuple[float, ...]:
        return (
            1 if options.is_greedy else options.temperature,
            min(options.top_k, self._vocabulary) if options.top_k > 0 else self._vocabulary,
            max(options.top_p, _LEAST_TOP_P) if options.top_p < 1 else _NO_TOP_P,
            options.min_p,
            options.repetition_penalty,
            options.frequency_penalty,
            options.presence_penalty,
        )

    def _penalise(
        self,
        logits: torch.Tensor,
        draws: Sequence[Draw],
        token_table: torch.Tensor | None,
        repetition: torch.Tensor,
        frequency: torch.Tensor,
        presence: torch.Tensor,
    ) -> None:
        """The repetition penalty is for every token so far. The other two are for generated ones."""
        histories = {row: draw for row, draw in enumerate(draws) if draw.options.has_penalties}
        shape = len(draws), max(len(draw.tokens) for draw in histories.values())
        tokens = np.zeros(shape, np.int64)
        is_generated = np.zeros(shape, np.float32)
        for row, draw in histories.items():
            tokens[row] = draw.tokens[0]  # As padding, it is penalised no more than it would be anyway.
            tokens[row, : len(draw.tokens)] = draw.tokens
            is_generated[row, draw.prompt_length : len(draw.tokens)] = 1
        history = self._tensor(tokens)
        if token_table is not None:
            history = token_table[history]
        counts = torch.zeros_like(logits).scatter_add_(1, history, self._tensor(is_generated)).gather(1, history)
        seen = logits.gather(1, history)
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        seen.addcmul_(counts, frequency, value=-1)
        seen.addcmul_(counts.sign_(), presence, value=-1)
        logits.scatter_(1, history, seen)

    def _add_bias(self, logits: torch.Tensor, options: Sequence[Options]) -> None:
        shape = len(options), max(len(each.logit_bias) for each in options)
        tokens = np.zeros(shape, np.int64)
        biases = np.zeros(shape, np.float32)
        for row, each in enumerate(options):
            tokens[row, : len(each.logit_bias)] = list(each.logit_bias)
            biases[row, : len(each.logit_bias)] = list(each.logit_bias.values())
        logits.scatter_add_(1, self._tensor(tokens), self._tensor(biases))

    def _keep_top(self, probabilities: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> None:
        """`top_p` is a share of what `top_k` leaves. Multiplying, unlike filling, lets NaN through to be noticed."""
        ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
        ranked.mul_(self._ranks < top_k)
        wanted = top_p * ranked.sum(-1, keepdim=True)
        ranked.mul_(ranked.cumsum(-1).sub_(ranked) < wanted)
        probabilities.scatter_(1, order, ranked)

    def _negated_exponentials(self, draws: Sequence[Draw]) -> torch.Tensor:
        """One for each row and token, from a multiply-add hash of the token's key with two random numbers of the row.

        torch's generators serve a whole tensor, so they would take a call for each row.
        """
        digests = b"".join(blake2b(b"%d" % len(draw.tokens), key=draw.seed, digest_size=8).digest() for draw in draws)
        # Both are odd and the tokens' keys are even, so a hash is never 0 or -2**31.
        keys = np.frombuffer(digests, np.int32).reshape(-1, 2) | 1
        # With one variate for all its tokens, a greedy row takes the likeliest.
        keys[[draw.options.is_greedy for draw in draws]] = 0, 2**30
        multiplier, offset = self._tensor(keys.T[:, :, None]).unbind()
        hashes = torch.addcmul(offset, multiplier, self._token_keys).abs_()
        # A little under 2**-31, so that rounding never gives log(0). log1p resolves the small variates, which win.
        return hashes.mul(-(1 - 2**-23) / 2**31).log1p_()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_device(torch.from_numpy(np.ascontiguousarray(array)), self._device)
