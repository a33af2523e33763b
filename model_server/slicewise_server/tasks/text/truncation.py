"""Tokenising texts and pairs of texts. The tokenizer cuts those that are too long, at a cost that is bounded."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from slicewise_server.errors import BadRequestError

Row = tuple[str, ...]
"""One text, or a pair."""

MAX_CHARACTERS = 2**20
"""The most that a tokenizer is given of one text. It needs a few hundred bytes for each character."""
# Most texts have 4 or 5 bytes for a token. One with more than this for each token of the limit is shortened first.
_BYTES_PER_TOKEN = 8
# Where a text is cut changes the tokens next to the cut: up to 100 in WordPiece, which is its longest word.
_MARGIN_TOKENS = 128
# A fast tokenizer keeps what it cuts off, and of a pair every combination of the parts. So it gets few rows at a time.
_ROWS_AT_ONCE = 32


class Truncator:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._cuts_start = tokenizer.truncation_side == "left"

    def encode(self, rows: Sequence[Row], **options: Any) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each row's tokens, as the tokenizer gives them with `truncation=True`, and whether any were cut off."""
        shortened = self.shortened(rows)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = shortened[start : start + _ROWS_AT_ONCE]
            encoded = self._encoded(some, self._max_tokens, **options)
            # Only a row that fills the limit may have been cut. It was if it fills a higher limit too.
            full = [place for place, tokens in enumerate(encoded) if len(tokens["input_ids"]) >= self._max_tokens]
            longer = self._encoded([some[place] for place in full], self._max_tokens + 1, **options) if full else []
            cut = {place for place, each in zip(full, longer, strict=True) if len(each["input_ids"]) > self._max_tokens}
            yield from ((tokens, place in cut) for place, tokens in enumerate(encoded))

    def shortened(self, rows: Sequence[Row]) -> list[Row]:
        """The rows without most of what would be cut off. The tokenizer truncates each to the same tokens as before."""
        # A query comes once for each text that it is paired with.
        part = cache(self._part)
        count = cache(partial(count_tokens, self._tokenizer))
        keep = self._max_tokens + _MARGIN_TOKENS

        def shorten(row: Row) -> Row:
            if all(len(text.encode()) <= self._max_tokens * _BYTES_PER_TOKEN for text in row):
                return row
            return (part(row[0], keep),) if len(row) == 1 else self._shortened_pair(row, keep, part, count)

        return [shorten(row) for row in rows]

    def _shortened_pair(
        self, pair: Row, keep: int, part: Callable[[str, int], str], count: Callable[[str], int]
    ) -> Row:
        """If both texts are cut, the longer gets the odd token. So it must stay the longer."""
        if not self._tokenizer.is_fast:
            return tuple(map(_readable, pair))
        parts = [part(text, keep) for text in pair]
        too_long = [place for place in (1, 0) if parts[place] != pair[place]]
        if too_long:
            longer = max(too_long, key=lambda place: count(pair[place])) if len(too_long) == 2 else too_long[0]
            parts[longer] = part(pair[longer], keep + 2 * _MARGIN_TOKENS)
        return tuple(parts)

    def _part(self, text: str, tokens: int) -> str:
        """The end of the text that the tokenizer keeps, with about so many tokens, or all of it if it has no more."""
        characters = tokens * _BYTES_PER_TOKEN
        while True:
            part = self._end(text, characters)
            encoded = self._tokenizer(
                part, add_special_tokens=False, return_offsets_mapping=self._tokenizer.is_fast, verbose=False
            )
            if len(encoded["input_ids"]) > tokens:
                break
            if characters >= len(text):
                return text
            if characters >= MAX_CHARACTERS:
                raise BadRequestError(f"a text has {characters:,} characters with almost no words among them")
            characters = min(4 * characters, MAX_CHARACTERS)
        if not self._tokenizer.is_fast:
            return part
        offsets = encoded["offset_mapping"]
        return part[offsets[-tokens][0] :] if self._cuts_start else part[: offsets[tokens][0]]

    def _end(self, text: str, characters: int) -> str:
        if not self._cuts_start or characters >= len(text):
            return text[:characters]
        # A run of digits is split into tokens from its start, so the part begins at a space if there is one.
        space = text.rfind(" ", max(len(text) - MAX_CHARACTERS, 0), len(text) - characters + 1)
        return text[space:] if space >= 0 else text[-MAX_CHARACTERS:]

    def _encoded(self, rows: Sequence[Row], limit: int, **options: Any) -> list[dict[str, Any]]:
        columns = map(list, zip(*rows, strict=True))
        encoded = self._tokenizer(*columns, truncation=True, max_length=limit, verbose=False, **options)
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]


def count_tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer(_readable(text), add_special_tokens=False, verbose=False)["input_ids"])


def _readable(text: str) -> str:
    """Refuses a text that must be tokenised whole, and is too long for that."""
    if len(text) > MAX_CHARACTERS:
        raise BadRequestError(f"a text that is read whole may have {MAX_CHARACTERS:,} characters, not {len(text):,}")
    return text
