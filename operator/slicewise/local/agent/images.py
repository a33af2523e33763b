"""Maps the images that can be "pulled", the chart's and llama.cpp's, to programs on this machine."""

import asyncio
import json
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from slicewise.api.schema import Json
from slicewise.local import chart
from slicewise.local.errors import ClusterError
from slicewise.local.host import tools
from slicewise.policy.pods.vllm import given_flags

LLAMA_CPP = "ghcr.io/ggml-org/llama.cpp:server"
LLAMA_CPP_PACKAGES = ("llama.cpp ==9222 cpu_*",)
# This variable adds images, such as an earlier release's. It is a JSON object from each name to its program's path
# or, for an image that is mounted as a volume, to a folder.
EXTRA_IMAGES_VARIABLE = "SLICEWISE_LOCAL_IMAGES"
# This variable has the path of the `vllm` command that stands for vLLM's images. By default, it is the one on PATH.
VLLM_VARIABLE = "SLICEWISE_LOCAL_VLLM"

# The GPUs are simulated, so vLLM's build for the CPU runs in one process, and starts without minutes of compiling.
VLLM_CPU_FLAGS = (
    "--tensor-parallel-size=1",
    "--pipeline-parallel-size=1",
    "--distributed-executor-backend=uni",
    "--enforce-eager",
)
VLLM_CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The path of a Unix socket has at most 107 characters, which a pod's own TMPDIR leaves no room for.
    "VLLM_RPC_BASE_PATH": tempfile.gettempdir(),
}

# Pods inherit what a download needs to get through this machine's proxy, but no credentials.
_INHERITED = ("HF_ENDPOINT", "HF_HUB_", "HTTPS_PROXY", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


@dataclass(frozen=True)
class Image:
    programs: Path
    entrypoint: str
    environment: dict[str, str] = field(default_factory=dict)
    user: str = "65532"
    """The image's USER. Programs here run as whoever started the cluster, but a kubelet's check of it is made."""
    adapt: Callable[[list[str]], list[str]] = list
    """Changes a container's arguments to those that the program needs on this machine."""


def extra_images() -> dict[str, Path]:
    return {name: Path(path) for name, path in json.loads(os.environ.get(EXTRA_IMAGES_VARIABLE, "{}")).items()}


async def pull(name: str) -> Image:
    if name == LLAMA_CPP:
        return Image(await asyncio.to_thread(tools.install, LLAMA_CPP_PACKAGES), "llama-server", user="0")
    if program := extra_images().get(name):
        return Image(program.parent, program.name, _server_environment())
    vllm_images = _vllm_images()
    if name in vllm_images:
        return _vllm()
    for full_name, image in _of_the_chart().items():
        if name in (full_name, full_name.partition("/")[2]):
            return image
    known = ", ".join([*_of_the_chart(), *vllm_images])
    raise ClusterError(f"the local cluster has only the images {known} and {LLAMA_CPP}")


def user_refusal(image: Image, security: Json) -> str | None:
    """Returns the kubelet's words for a container that might run as root, and must not."""
    if not security.get("runAsNonRoot") or security.get("runAsUser"):
        return None
    if not image.user.isdigit():
        unverified = f"image has non-numeric user ({image.user}), cannot verify user is non-root"
        return f"container has runAsNonRoot and {unverified}"
    return "container has runAsNonRoot and image will run as root" if image.user == "0" else None


def _vllm() -> Image:
    found = shutil.which(os.environ.get(VLLM_VARIABLE) or "vllm")
    if found is None or Path(found).name != "vllm":
        raise ClusterError(
            "the local cluster runs a `vllm` command of this machine in its place, and finds none. Install vLLM's "
            f"build for the CPU, set {VLLM_VARIABLE} to the command's absolute path, and start the cluster anew"
        )
    environment = _server_environment() | VLLM_CPU_ENVIRONMENT
    return Image(Path(found).parent, "vllm", environment, user="0", adapt=_for_vllm_on_cpu)


def _for_vllm_on_cpu(arguments: list[str]) -> list[str]:
    # Most CPUs are far slower in 16 bits.
    precision = [] if "dtype" in given_flags(arguments) else ["--dtype=float32"]
    return [*arguments, *precision, *VLLM_CPU_FLAGS]


@cache
def _vllm_images() -> tuple[str, str]:
    values = chart.default_values()["vllm"]
    return values["image"], values["cpuImage"]


def _server_environment() -> dict[str, str]:
    hub = Path(os.environ.get("HF_HOME") or tools.user_cache() / "huggingface") / "hub"
    return {
        # All replicas share the user's own downloads, and this machine's few cores.
        "HF_HUB_CACHE": str(hub),
        "OMP_NUM_THREADS": "1",
        # This machine's cloud identity, if it has one, is not the pods' to use.
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        **{name: value for name, value in os.environ.items() if name.upper().startswith(_INHERITED)},
    }


@cache
def _of_the_chart() -> dict[str, Image]:
    values = chart.default_values()
    scripts = Path(sysconfig.get_path("scripts"))
    # The programs must find the same code as the command that started the cluster.
    python = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
    return {
        values["operator"]["image"]: Image(scripts, "slicewise", python),
        values["server"]["image"]: Image(scripts, "slicewise-server", python | _server_environment()),
        values["prometheus"]["image"]: Image(tools.path("prometheus").parent, "prometheus", user="nobody"),
    }
