"""This module reads from NCCL's log how it really reaches the other nodes, since it falls back to TCP silently."""

import os
import re
from pathlib import Path

from slicewise_common.server_state import TCP_TRANSPORT

# NCCL writes one of these for each channel that it opens, as in "via NET/IB/0/GDRDMA" or "via NET/Socket/0".
_CHANNEL = re.compile(r"via NET/([^/\n]+)/\d+(?:\(\d+\))?(/GDRDMA)?")
_MAX_LOG_CHARACTERS = 2**22


def transport() -> str | None:
    """Returns TCP if any channel uses it, or else a name such as IB or IB/GDRDMA. Each rank has a file of its own."""
    pattern = os.environ.get("NCCL_DEBUG_FILE")
    if not pattern:
        return None
    found = set()
    for path in Path(pattern).parent.glob(re.sub("%[hp]", "*", Path(pattern).name)):
        with path.open(errors="replace") as file:
            found |= {network + direct for network, direct in _CHANNEL.findall(file.read(_MAX_LOG_CHARACTERS))}
    return TCP_TRANSPORT if "Socket" in found else min(found, default=None)
