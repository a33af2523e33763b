"""Installs other projects' packages, each in its own environment, since their pins clash with ours and each other's.

Each lies on top of ours, so all run the very same torch and transformers.
"""

import subprocess
import sysconfig
import venv
from hashlib import sha256
from pathlib import Path

from slicewise.local.host.tools import user_cache

_OUR_PACKAGES = sysconfig.get_path("purelib")
PACKAGES = {
    "kserve": ["kserve==0.21.0"],
    "langchain": ["langchain-openai==1.8.11", "langchain-cohere==0.6.0"],
    "lm-eval": ["lm-eval[api]==0.4.13"],
    # Without the last two pins, pip finds no versions that fit together.
    "mlserver": [
        "mlserver==1.7.1",
        "uvloop==0.21.0",
        "opentelemetry-instrumentation-fastapi==0.55b1",
        "opentelemetry-instrumentation-grpc==0.55b1",
    ],
    "mosec": ["mosec==0.9.8"],
    "torchserve": ["torchserve==0.12.0", "torch-model-archiver==0.12.0", "setuptools<80"],
    "transformers": ["fastapi", "uvicorn", "requests"],
    "triton": ["nvidia-pytriton==0.7.0"],
    "tritonclient": ["tritonclient[http,grpc]==2.75.0"],
}


def create_layered_environment(folder):
    """Creates an environment that also sees our packages, pip among them, and returns its `bin` folder."""
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "slicewise.pth").write_text(_OUR_PACKAGES)
    return folder / "bin"


def environment(name):
    """Returns the `bin` folder of one of the environments above, which is installed on first use."""
    # pip leaves out whatever our own environment has, so a change there calls for a new install.
    ours = sorted(each.name for each in Path(_OUR_PACKAGES).glob("*.dist-info"))
    digest = sha256(repr([_OUR_PACKAGES, ours, PACKAGES[name]]).encode()).hexdigest()[:8]
    folder = user_cache() / "slicewise/environments" / f"{name}-{digest}"
    if not (folder / "complete").exists():
        pip = [create_layered_environment(folder) / "python", "-m", "pip"]
        # Most of these packages' files are never imported, so compiling them all would be wasted.
        subprocess.run([*pip, "install", "--quiet", "--no-compile", "--no-warn-conflicts", *PACKAGES[name]], check=True)
        (folder / "complete").touch()
    return folder / "bin"
