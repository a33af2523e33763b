"""Compiling kernels for GPUs that are not there, exactly as the product launches them."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

# The bytes of shared memory that one program may use on a T4, an A100, an L4 and an H100.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def compiled(module, function, architecture):
    """Calls `function(architecture)` of that module, in a process where launching a kernel only compiles it.

    Returns the name, shared memory and size of machine code of each distinct kernel. Its tensors may be on the CPU.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, module, function, str(architecture)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [SimpleNamespace(**each) for each in json.loads(done.stdout)]


def _main(module, function, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = {"name": kernel.name, "shared": kernel.metadata.shared, "code": len(kernel.asm["cubin"])}

    triton.JITFunction.run = compile_only
    getattr(import_module(module), function)(architecture)
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
