"""Turning tokens into text as they come."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4


class Transcript:
    """It holds back half a character, and whatever may yet become a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        # A token's text can depend on those before it, as with a leading space.
        self._known, self._new, self._held = list(prompt[-_CONTEXT_TOKENS:]), list[int](), ""

    def add(self, token: int | None, *, is_last: bool) -> str:
        # Some tokenizers garble a whole run of bytes if it begins inside a character.
        while "\N{REPLACEMENT CHARACTER}" in (known_text := self._decode(self._known)):
            del self._known[0]
        self._new += [] if token is None else [token]
        text = self._decode(self._known + self._new)
        if is_last or not text.endswith("\N{REPLACEMENT CHARACTER}"):
            self._held += text[len(known_text) :]
            self._known, self._new = (self._known + self._new)[-max(_CONTEXT_TOKENS, len(self._new)) :], []
        if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
            self.has_stopped = True
            return self._held[: min(found)]
        starts = range(len(self._held)) if self._stops and not is_last else ()
        safe = next(
            (at for at in starts if any(stop.startswith(self._held[at:]) for stop in self._stops)), len(self._held)
        )
        told, self._held = self._held[:safe], self._held[safe:]
        return told
