"""The ways in which a request can go wrong."""

MAX_BODY_BYTES = 32 * 2**20
# The statuses that mean "not now", and that another pod or a later try may not give.
BUSY = (429, 503)


class RefusalError(Exception):
    """A request that the router answers itself. The status is HTTP's."""

    def __init__(self, status: int, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class AsleepError(RefusalError):
    """A question of readiness to a model that a request would wake. The question alone does not."""


class PodError(Exception):
    """A pod gave no whole reply."""


class UnreachableError(PodError):
    """The request never got there."""


class DroppedError(PodError):
    """The connection broke before any of the reply had gone to the client."""


class CutShortError(PodError):
    """The reply broke off after the client had got a part of it."""


def too_large() -> RefusalError:
    return RefusalError(413, f"the request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
