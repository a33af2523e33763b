"""Where to send requests, and what to put in them."""

import json
import math
import re
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from slicewise_common.files import ReadError, json_values

_SENTENCE = "A slow start, but the second half is clever and warm, and the cast never puts a foot wrong."
_LENGTH = 16
_REQUEST_FIELDS = {"instances", "inputs", "input", "prompt", "messages"}


class BenchError(Exception):
    pass


class Target(NamedTuple):
    url: str
    bodies: list[bytes]


def read_bodies(text: str) -> list[bytes]:
    """One JSON value, several in a row as in JSON Lines, or an array of requests. Raises ReadError."""
    bodies = [body for _, body in json_values(text)]
    # Some other route may take an array as its body.
    is_one_array = len(bodies) == 1 and isinstance(bodies[0], list)
    if is_one_array and all(isinstance(each, dict) and each.keys() & _REQUEST_FIELDS for each in bodies[0]):
        bodies = bodies[0]
    if not bodies:
        raise ReadError("it is empty")
    return [json.dumps(body).encode() for body in bodies]


async def find(session: aiohttp.ClientSession, address: str, model: str | None, bodies: list[bytes]) -> Target:
    """`address` is a route, a model's /v2/models/NAME, a server, or the base URL of OpenAI's API."""
    url = URL(address if "://" in address else f"http://{address}")
    path = url.path.rstrip("/")
    if path.endswith("/v1"):
        url = url.with_path(path := f"{path}/chat/completions", keep_query=True)
    if not path or path.endswith(("/v1/completions", "/v1/chat/completions", "/v1/embeddings")):
        if path and bodies:
            return Target(str(url), bodies)
        model = model or await _only_model(session, url.with_path(f"{path.rpartition('/v1/')[0]}/v1/models"))
        if path:
            return Target(str(url), [json.dumps(each).encode() for each in _openai(path, model)])
        path = f"/v2/models/{model}"
    if not (found := re.fullmatch(r"(.*/v2/models/[^/]+(/versions/[^/]+)?)(/infer)?", path)):
        if not bodies:
            raise BenchError(f"no request can be made up for {path}; give one with --body")
        return Target(str(url), bodies)
    if not bodies:
        inputs = (await _get(session, url.with_path(found[1]), "give a request with --body")).get("inputs")
        try:
            tensors = [_tensor(each) for each in inputs or []]
        except (KeyError, TypeError):
            tensors = []
        if not tensors:
            raise BenchError("the model does not describe its inputs and their shapes; give a request with --body")
        bodies = [json.dumps({"inputs": tensors}).encode()]
    return Target(str(url.with_path(f"{found[1]}/infer", keep_query=True)), bodies)


async def _only_model(session: aiohttp.ClientSession, url: URL) -> str:
    listing = await _get(session, url, "name the model with --model")
    try:
        cards = listing.get("data", listing.get("models")) or []
        known = [each if isinstance(each, str) else str(each["id"]) for each in cards]
    except (KeyError, TypeError):
        raise BenchError(f"{url} did not answer with a list of models; name the model with --model") from None
    if len(known) != 1:
        raise BenchError(f"the server has the models {', '.join(known or ['(none)'])}; name one with --model")
    return known[0]


async def _get(session: aiohttp.ClientSession, url: URL, advice: str) -> dict[str, Any]:
    try:
        async with session.get(url, allow_redirects=False) as reply:
            if reply.status != 200:
                raise BenchError(f"{url} answered {reply.status}: {(await reply.text())[:200].strip()}; {advice}")
            return dict(await reply.json(content_type=None))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"cannot reach {url}: {str(error) or 'no answer in time'}") from None
    except (ValueError, TypeError):
        raise BenchError(f"{url} did not answer with a JSON object; {advice}") from None


def _openai(path: str, model: str) -> list[dict[str, Any]]:
    """Each begins differently, so that a prefix cache does not flatter the server."""
    prompts = [f"Review {number}: {_SENTENCE} Go on." for number in range(10_000)]
    if path.endswith("embeddings"):
        return [{"model": model, "input": each} for each in prompts]
    options = {"model": model, "max_tokens": 64, "stream": True}
    if path.endswith("/chat/completions"):
        return [options | {"messages": [{"role": "user", "content": each}]} for each in prompts]
    return [options | {"prompt": each} for each in prompts]


def _tensor(described: dict[str, Any]) -> dict[str, Any]:
    shape = [size if size > 0 else _LENGTH if place else 1 for place, size in enumerate(described["shape"])]
    value = {"BYTES": _SENTENCE, "BOOL": True}.get(described["datatype"], 1)
    return {key: described[key] for key in ("name", "datatype")} | {"shape": shape, "data": [value] * math.prod(shape)}
