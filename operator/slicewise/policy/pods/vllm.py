"""Names vLLM's images, reads a user's flags for it, and finds the settings that it could not honour."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slicewise.api.template import Server, Template


class VllmImages(NamedTuple):
    """vLLM's flags change between releases. Those that the operator writes are checked against this one."""

    gpu: str = "docker.io/vllm/vllm-openai:v0.32.0"
    cpu: str = "docker.io/vllm/vllm-openai-cpu:v0.32.0"


class Runner(NamedTuple):
    """The values of vLLM's --runner and --convert."""

    name: str | None = None
    convert: str | None = None


RUNNERS = {
    None: Runner(),
    "text-generation": Runner("generate"),
    "image-text-to-text": Runner("generate"),
    "automatic-speech-recognition": Runner("generate"),
    "embedding": Runner("pooling", "embed"),
    "reranking": Runner("pooling", "classify"),
    "text-classification": Runner("pooling", "classify"),
    "token-classification": Runner("pooling"),
}

_PLAIN_HTTP = "the routers reach vLLM over plain HTTP, at an address that the operator chooses"
_BY_URI = "model.uri names the model and its revision"
RESERVED_FLAGS = {
    **dict.fromkeys(("host", "port", "uds", "grpc", "headless", "ssl-keyfile", "ssl-certfile"), _PLAIN_HTTP),
    **dict.fromkeys(("model", "revision"), _BY_URI),
    **dict.fromkeys(("nnodes", "node-rank", "master-addr"), "set gpu.nodes, and the operator joins the nodes"),
    "served-model-name": "the model is served under the service's name",
    "config": "vLLM reads only one such file, which Slicewise writes; give each setting as a flag",
    "api-key": "the routers check keys; see traffic.apiKeySecretName",
}


def given_flags(args: Sequence[str] | None) -> dict[str, str]:
    """Maps the name of each long flag to its first value, or to an empty string. vLLM takes _ for - in a name."""
    words = list(args or ())
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, has_value, value = word.removeprefix("--").partition("=")
            flags[name.replace("_", "-")] = value if has_value or following.startswith("-") else following
    return flags


def mistakes(template: Template) -> Iterator[tuple[str, str]]:
    """Yields the path of each setting that vLLM cannot honour, and why."""
    server = template.server
    if server is None or not server.is_vllm:
        return
    model = template.model
    if model.handler:
        yield "model.handler", "vLLM runs no handler; leave out server.engine"
    if model.task not in RUNNERS:
        yield "model.task", f"vLLM runs only the tasks {', '.join(filter(None, RUNNERS))}"
    if server.precision == "int8":
        yield "server.precision", "vLLM has no int8 of its own; name a quantized checkpoint in model.uri"
    if server.batching and server.batching.max_wait:
        yield "server.batching.maxWait", "vLLM never waits for a batch to fill; leave this out"
    for message in _mistakes_in_args(server, trusts_remote_code=bool(model.trust_remote_code)):
        yield "server.args", message


def _mistakes_in_args(server: Server, *, trusts_remote_code: bool) -> Iterator[str]:
    if server.args and not server.args[0].startswith("-"):
        yield f"must begin with a flag, and not with {server.args[0][:100]}: {_BY_URI}"
    for name in filter(None, given_flags(server.args)):
        # vLLM's parser takes the start of a flag's name for the whole.
        if reserved := next((each for each in RESERVED_FLAGS if each.startswith(name)), None):
            yield f"leave out --{name}: {RESERVED_FLAGS[reserved]}"
        elif name == "trust-remote-code" and not trusts_remote_code:
            yield "set model.trustRemoteCode in place of --trust-remote-code, so that the code is downloaded too"
