"""The file that a request holds.

Only the bytes that were sent are read. transformers would take a string for a URL or a path, and fetch it.
"""

import base64
import binascii
import io
import string

import msgspec

from slicewise_server.errors import BadRequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = string.whitespace.encode()


class MediaParameters(msgspec.Struct, frozen=True):
    truncate: bool = True
    """If false, a file of which the model would get only a part is refused."""


def content(name: str, value: bytes) -> io.BytesIO:
    """JSON cannot carry bytes, so there a file comes in base64: in either alphabet, padded or not, or as a data URL."""
    text = value.lstrip()
    start = text[:8].lower()
    if start.startswith((b"http://", b"https://", b"file://")):
        raise BadRequestError(f"input {name!r} is a URL, which the server never opens; send the file itself")
    if start.startswith(b"data:"):
        text = text.partition(b",")[2]
    digits = text.translate(_FROM_URL_SAFE, _WHITESPACE)
    try:
        return io.BytesIO(base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
    except binascii.Error:
        return io.BytesIO(value)
