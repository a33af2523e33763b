"""The faults that the server reports in its own words."""

import re
from collections.abc import Iterator

# Only torch's allocator has a class for it, and on a MIG slice even that trips an assertion of its own instead.
_SAYS_OUT_OF_MEMORY = re.compile(
    r"NVML_SUCCESS == .*CUDACachingAllocator"
    r"|(CUDA|Cuda)[^\n]{0,30}out of memory"
    r"|CU[A-Z_]+_ALLOC(ATION)?_FAILED"
    r"|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublas(Lt)?Create"
    r"|Failed to allocate memory"  # ONNX Runtime
    r"|Error Code \d+: (OutOfMemory|Cuda Runtime \(out of memory)"  # TensorRT
)


class LoadError(Exception):
    """The model cannot be served. The message, one line, ends the log and so reaches the service's status."""


class UnsuitedError(LoadError):
    def __init__(self, why: str) -> None:
        super().__init__(f"text-generation cannot run this model, since {why}; the task pipeline can, on one GPU")


class FastPathCrashError(LoadError):
    """A fast path broke the device during its start-up check. A new process can serve without it."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(f"the fast path {path} failed its check, and {cause}")
        self.path = path


class RequestError(Exception):
    """One request cannot be answered."""

    status = 500


class BadRequestError(RequestError):
    status = 400


class OptionError(BadRequestError):
    def __init__(self, name: str, fault: str) -> None:
        super().__init__(f"{name[:100]!r} {fault}")
        self.name = name[:100]


class ContextError(BadRequestError):
    def __init__(self, prompt: int, more: int | None, context: int) -> None:
        asked = f"the prompt has {prompt} tokens" + (f" and max_tokens is {more}" if more else "")
        super().__init__(f"{asked}, but the context is {context}" if prompt else "the prompt is empty")


class NotFoundError(RequestError):
    status = 404


class TooLargeError(RequestError):
    status = 413


class UnavailableError(RequestError):
    status = 503


class RowsError(RequestError):
    """An output does not have a row for each that the model was given."""


class OutOfMemoryError(RequestError):
    """The batch did not fit on the device, which is still usable."""


class DeviceError(RequestError):
    """CUDA refused one call, such as a kernel's launch. The device is still usable."""


class DeviceLostError(UnavailableError):
    """CUDA will fail every later call, and only a new process can mend that."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then the one that it was raised from or while handling, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    """torch's class has the same name as ours. Of messages only a RuntimeError's counts: others quote user input."""
    return any(
        type(cause).__name__ == OutOfMemoryError.__name__
        or (isinstance(cause, RuntimeError) and _SAYS_OUT_OF_MEMORY.search(str(cause)))
        for cause in causes(error)
    )


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]
