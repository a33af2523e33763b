"""The steps of a run, in order.

The steps of one stage run side by side. A step that is timed, or that needs the card's memory, is alone in its stage.
"""

from dataclasses import dataclass

_CHECK_SECONDS = 200


@dataclass(frozen=True)
class Step:
    name: str
    limit_seconds: float
    """About twice the time that the step is expected to take on an H100."""
    module: str
    arguments: tuple[str, ...] = ()
    rehearsal_arguments: tuple[str, ...] = ()
    """These follow the others on the CPU."""
    is_optional: bool = False
    """If the deadline leaves no time for it, the step is skipped and not failed."""


def _tests(name: str, file: str) -> Step:
    return Step(name, _CHECK_SECONDS, "pytest", (file,))


STAGES = [
    [Step("card", 60, "benchmarks.gpu.card")],
    [
        Step("prepare", _CHECK_SECONDS, "benchmarks.gpu.prepare"),
        # A GPU has no use for compiling ahead of time. Triton's interpreter is slow, so a rehearsal takes a sample.
        Step(
            "kernels",
            _CHECK_SECONDS,
            "pytest",
            ("tests/kernels", "-k", "not ahead_of_time and not shared_memory"),
            rehearsal_arguments=("-k", "half_precision"),
        ),
        _tests("generation", "tests/gpu/test_generation.py"),
        _tests("fast-paths", "tests/gpu/test_fast_paths.py"),
        _tests("encoders", "tests/gpu/test_encoders.py"),
        _tests("faults", "tests/gpu/test_faults.py"),
        _tests("engines", "tests/gpu/test_engines.py"),
    ],
    [Step("llama-8b", 200, "benchmarks.gpu.decode_speed", ("llama-8b",))],
    [Step("distilbert", 140, "benchmarks.gpu.encoder_speed", ("distilbert",))],
    [Step("resnet-50", 140, "benchmarks.gpu.encoder_speed", ("resnet-50",))],
    [Step("memory-cap", 180, "benchmarks.gpu.memory_cap")],
    [Step("bert-large", 180, "benchmarks.gpu.encoder_speed", ("bert-large",), is_optional=True)],
]
