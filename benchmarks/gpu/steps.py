"""The steps of a run, in order.

The steps of one stage run side by side. A step that is timed, or that needs the card's memory, is alone in its stage.
"""

from dataclasses import dataclass

from tests.support.paths import ROOT

_CHECK_SECONDS = 200


@dataclass(frozen=True)
class Step:
    name: str
    limit_seconds: float
    """About twice the time that the step is expected to take on an H100."""
    module: str
    arguments: tuple[str, ...] = ()
    is_optional: bool = False
    """If the deadline leaves no time for it, the step is skipped and not failed."""


def stages(device: str) -> list[list[Step]]:
    # A GPU has no use for compiling ahead of time. Triton's interpreter is slow, so a rehearsal takes a sample.
    kernels = "half_precision" if device == "cpu" else "not ahead_of_time and not shared_memory"
    return [
        [Step("card", 60, "benchmarks.gpu.card")],
        [
            Step("prepare", _CHECK_SECONDS, "benchmarks.gpu.prepare"),
            Step("kernels", _CHECK_SECONDS, "pytest", ("tests/kernels", "-k", kernels)),
            *_test_steps(device),
        ],
        [Step("llama-8b", 200, "benchmarks.gpu.decode_speed", ("llama-8b",))],
        [Step("distilbert", 140, "benchmarks.gpu.encoder_speed", ("distilbert",))],
        [Step("resnet-50", 140, "benchmarks.gpu.encoder_speed", ("resnet-50",))],
        [Step("memory-cap", 180, "benchmarks.gpu.memory_cap")],
        [Step("pool", 120, "benchmarks.gpu.pool")],
        [Step("bert-large", 180, "benchmarks.gpu.encoder_speed", ("bert-large",), is_optional=True)],
    ]


def _test_steps(device: str) -> list[Step]:
    """Each file of tests is a step. A rehearsal joins them, since its time goes mostly to each process's imports."""
    files = sorted(ROOT.glob("tests/gpu/test_*.py"))
    if device == "cpu":
        return [Step("tests", _CHECK_SECONDS, "pytest", tuple(map(str, files)))]
    names = [file.stem.removeprefix("test_").replace("_", "-") for file in files]
    return [Step(name, _CHECK_SECONDS, "pytest", (str(file),)) for name, file in zip(names, files, strict=True)]
