"""Runs the server of a ModelPool's pod, and makes tiny models whose answers say which one they are."""

import json
import math
import shutil
import sys
import threading
from contextlib import contextmanager

import numpy as np
import urllib3
from onnx import TensorProto, helper, numpy_helper, save
from prometheus_client.parser import text_string_to_metric_families

from tests.support.http import outputs, tensor
from tests.support.servers.model_server import server_process
from tests.support.waiting import until

MODEL_IMAGE = "registry.example.com/seven:v1"
ONES = {"inputs": [tensor("x", "FP32", [1, 1], [1.0])]}


def numbered_model(folder, number, size=4):
    """Saves an ONNX model of about `size` bytes, which multiplies its input by `number`."""
    folder.mkdir(parents=True, exist_ok=True)
    width = max(math.isqrt(size // 4), 1)
    spread = np.zeros((1, width), np.float32)
    spread[0, 0] = number
    matrices = {"spread": spread, "same": np.eye(width, dtype=np.float32), "total": np.ones((width, 1), np.float32)}
    weights = [numpy_helper.from_array(matrix, name) for name, matrix in matrices.items()]
    steps = [("x", "spread", "g"), ("g", "same", "h"), ("h", "total", "y")]
    nodes = [helper.make_node("MatMul", [given, matrix], [result]) for given, matrix, result in steps]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 1]) for name in "xy")
    graph = helper.make_graph(nodes, "numbered", [x], [y], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), folder / "model.onnx")
    return f"file://{folder}"


class PoolServer:
    def __init__(self, process, url, members_file):
        self.process = process
        self.url = url
        self._file = members_file
        self._http = urllib3.PoolManager(maxsize=16, retries=False, timeout=120)

    def list(self, *entries):
        """Each entry needs a service and a uri. Returns once the server has read them."""
        listed = [{"revision": each["service"], **each} for each in entries]
        self._file.with_suffix(".new").write_text(json.dumps(listed))
        self._file.with_suffix(".new").replace(self._file)
        wanted = {each["revision"]: each.get("id", "") for each in listed}
        until(lambda: {name: state.get("id", "") for name, state in self.members().items()} == wanted)

    def post(self, service, body=ONES, revision=None):
        headers = {"Slicewise-Member": revision} if revision else {}
        return self._http.request("POST", f"{self.url}/v2/models/{service}/infer", json=body, headers=headers)

    def number(self, service, revision=None):
        response = self.post(service, revision=revision)
        assert response.status == 200, response.data
        return outputs(response.json())["y"][0]

    def members(self):
        """Returns nothing while the server is being started again."""
        try:
            return self._http.request("GET", f"{self.url}/slicewise/state").json()["members"]
        except urllib3.exceptions.HTTPError:
            return {}

    def failure(self, revision):
        return until(lambda: self.members().get(revision, {}).get("failure"))

    def metric(self, name, **labels):
        """Returns None while the server is being started again."""
        try:
            exposition = self._http.request("GET", f"{self.url}/metrics").data.decode()
        except urllib3.exceptions.HTTPError:
            return None
        families = text_string_to_metric_families(exposition)
        samples = (sample for family in families for sample in family.samples)
        wanted = f"slicewise_server_pool_{name}"
        return sum(each.value for each in samples if each.name == wanted and labels.items() <= each.labels.items())


@contextmanager
def pool_server(folder, *flags, **environment):
    members_file = folder / "members.json"
    with server_process("pool", members_file, f"--cache={folder / 'cache'}", *flags, **environment) as (process, url):
        # A full pipe would stop the server.
        log = threading.Thread(target=shutil.copyfileobj, args=(process.stderr, sys.stderr), daemon=True)
        log.start()
        try:
            yield PoolServer(process, url, members_file)
        finally:
            process.terminate()
            assert process.wait() == 0
            log.join()
