"""How a caller wants text to be generated. The names and defaults are OpenAI's, with a few that other servers share."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from slicewise_server import parameters

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
# Clients send these with the value that means "off".
_OFF: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class Options(msgspec.Struct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1
    top_p: _Share = 1
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: _Share = 0
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Meta(ge=0.1, le=10)] = 1
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Annotated[list[_Stop], Meta(max_length=16)] = []
    n: Annotated[int, Meta(ge=1, le=16)] = 1
    ignore_eos: bool = False

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-4

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def seed_of(self, choice: int) -> bytes:
        """What a choice's random numbers follow from. No two pairs of a seed and a choice share it."""
        return secrets.token_bytes(16) if self.seed is None else b"%d/%d" % (self.seed % 2**64, choice)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Raises OptionError. Nothing is accepted and then ignored, but what could not change an answer."""
        wanted = {
            name: value
            for name, value in parameters.effective(given).items()
            if not any(value == off and type(value) is type(off) for off in _OFF.get(name, ()))
        }
        if "max_completion_tokens" in wanted:
            wanted["max_tokens"] = wanted.pop("max_completion_tokens")
        if isinstance(wanted.get("stop"), str):
            wanted["stop"] = [wanted["stop"]]
        return parameters.parse(cls, wanted)
