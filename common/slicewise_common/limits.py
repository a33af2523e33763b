"""The limits that routers and model servers have in common. docs/reference/limits.md lists them."""

MIB = 2**20

MAX_CONNECTIONS = 20_000
MAX_TARGET_BYTES = 4096
MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 200
MAX_BODY_BYTES = 32 * MIB
"""This applies both to the body as sent and to what it inflates to."""
MAX_REPLY_BYTES = 128 * MIB
MEMORY_BUDGET_BYTES = 384 * MIB
"""All requests and unread replies of a process share this. One caller gets half, enough for any one request."""

MAX_TIMEOUT_SECONDS = 600
"""The longest `traffic.timeout`, and so the longest that a process drains."""
