"""The demo's chapter on a ModelPool. Its models are toys whose answers say which one they are."""

import json
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import urllib3

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.cli.demo.narrator import Narrator, expect
from slicewise.local.kubectl import Kubectl

_POOL = "small"
_MODELS = 40
_REQUESTS = 200
# Each model counts as about a third of a mebibyte, so this holds a quarter of them.
_MEMORY = "3Mi"


@dataclass(frozen=True)
class ModelPoolChapter:
    kubectl: Kubectl
    narrator: Narrator
    folder: Path

    def run(self) -> None:
        self.narrator.chapter(f"7. {_MODELS} models share one pod, whose memory holds a quarter of them")
        self.narrator.note(f"kubectl apply, a ModelPool and {_MODELS} services with modelPool: {_POOL}")
        self.kubectl.apply(_manifest(names.MODEL_POOL_KIND, _POOL, {"memory": _MEMORY, "scaling": {"maxReplicas": 1}}))
        uris = _write_models(self.folder)
        members = [
            _manifest(names.KIND, f"toy-{number}", {"model": {"uri": uri}, "modelPool": _POOL})
            for number, uri in enumerate(uris)
        ]
        self.kubectl.apply({"apiVersion": "v1", "kind": "List", "items": members})
        self.narrator.wait("every member to be ready", self._are_ready)
        url = self.kubectl.get("infsvc", "toy-0")["status"]["url"]
        # The second most popular model gets half as many requests as the first, and so on.
        asked = random.Random(0).choices(range(_MODELS), [1 / rank for rank in range(1, _MODELS + 1)], k=_REQUESTS)
        seconds: dict[bool, list[float]] = {True: [], False: []}
        for number in asked:
            started = time.perf_counter()
            was_evicted = _ask(url, number)
            seconds[was_evicted].append(time.perf_counter() - started)
        self.narrator.success(f"All {_REQUESTS} answers came from the right model")
        for was_evicted, words in ((False, "found their model loaded"), (True, "had it loaded from disk")):
            expect(bool(seconds[was_evicted]), f"no request {words}")
            median = 1000 * statistics.median(seconds[was_evicted])
            self.narrator.success(f"{len(seconds[was_evicted])} requests {words}, and took {median:.0f} ms")

    def _are_ready(self) -> tuple[bool, str]:
        members = [each for each in self.kubectl.get("infsvc")["items"] if each["spec"].get("modelPool")]
        ready = sum(bool(each["status"].get("readyReplicas")) for each in members)
        return ready == _MODELS, f"{ready} of {_MODELS} are ready"


def _manifest(kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": names.API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _write_models(folder: Path) -> list[str]:
    """Each multiplies its input by its own number."""
    import torch

    program = torch.export.export(
        torch.nn.Linear(1, 1, bias=False), (torch.ones(2, 1),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    folder.mkdir(parents=True)
    for number in range(_MODELS):
        program.state_dict["weight"].data.fill_(number)
        torch.export.save(program, folder / f"{number}.pt2")
    return [f"file://{folder}/{number}.pt2" for number in range(_MODELS)]


def _ask(url: str, number: int) -> bool:
    """Checks the model's answer, and returns whether it had to be loaded first."""
    reply = urllib3.request("POST", f"{url}/v1/models/toy-{number}:predict", json={"instances": [[1]]}, timeout=60)
    expect(
        reply.status == 200 and json.loads(reply.data)["predictions"] == [[number]],
        f"toy-{number} answered {reply.data!r}",
    )
    return "cold" in reply.headers["Server-Timing"]
