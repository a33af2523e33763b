"""Bounds on what the router holds at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

MAX_BODY_BYTES = 32 * 2**20


class RefusalError(Exception):
    """A request that the router answers itself."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Admission:
    """Each model has bounds of its own, so that one model's flood leaves room for the others."""

    def __init__(self, requests_per_model: int = 1024, bytes_per_model: int = 4 * MAX_BODY_BYTES) -> None:
        self._requests_per_model = requests_per_model
        self._bytes_per_model = bytes_per_model
        self._requests: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    @contextmanager
    def admit(self, model: str) -> Iterator["Ticket"]:
        if self._requests[model] >= self._requests_per_model:
            raise RefusalError(503, f"model {model!r} has too many requests in flight")
        ticket = Ticket(self, model)
        self._requests[model] += 1
        try:
            yield ticket
        finally:
            self._requests[model] -= 1
            self._bytes[model] -= ticket.size
            if not self._requests[model]:
                del self._requests[model], self._bytes[model]

    def take(self, model: str, size: int) -> None:
        if self._bytes[model] + size > self._bytes_per_model or self._bytes.total() > 4 * self._bytes_per_model:
            raise RefusalError(503, f"model {model!r} has too many bytes in flight")
        self._bytes[model] += size


class Ticket:
    """One admitted request. Its body is counted as it arrives, whatever length it claimed."""

    def __init__(self, admission: Admission, model: str) -> None:
        self._admission = admission
        self._model = model
        self.size = 0

    def grow_to(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise RefusalError(413, f"the request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
        self._admission.take(self._model, size - self.size)
        self.size = size
