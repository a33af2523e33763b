"""Writes the models and fills the compiler's cache while the checks run. Later steps can do both themselves."""

import subprocess
import sys
import time
from contextlib import suppress

import torch

from benchmarks.gpu import catalog, weights
from benchmarks.gpu.options import Options
from benchmarks.gpu.results import Outcome, report

# A compiler that takes longer is ended with this step, and goes on from its cache in the model's own step.
_COMPILING_SECONDS = 150


def main(options: Options) -> None:
    deadline = time.monotonic() + _COMPILING_SECONDS
    compilers = []
    written = []
    # The encoders come first, so that they compile while the large models are written.
    for model in sorted((catalog.model(name, options) for name in catalog.NAMES), key=lambda each: each.is_generative):
        if catalog.obstacle(model, options):
            continue
        weights.write(model, options)
        written.append(model.name)
        torch.cuda.empty_cache()
        if not model.is_generative and not options.is_rehearsal:
            compilers.append(subprocess.Popen([sys.executable, "-m", "benchmarks.gpu.bare", model.name, "0.01"]))
    report(options, "models", Outcome.OK, ", ".join(written))
    for compiler in compilers:
        with suppress(subprocess.TimeoutExpired):
            compiler.wait(deadline - time.monotonic())


if __name__ == "__main__":
    main(Options.inherited())
