"""Loads models from stores and PVCs, and checks that a revision keeps its weights."""

import io
import zipfile

import pytest

from tests.support.http import outputs, tensor
from tests.support.operator.manifests import claim
from tests.support.operator.namespace import HANDLERS, condition, is_settled
from tests.support.servers.object_store import Store
from tests.support.servers.pool import MODEL_IMAGE, ONES
from tests.support.waiting import until

pytestmark = pytest.mark.local_cluster

# Each stage lasts until the test makes a file with its name.
GATED = """
class Gated(Good):
    def __init__(self, folder, device):
        self.wait("Loading")

    def example(self):
        self.wait("Warming")
        return {"x": [0.0]}

    def wait(self, stage):
        import os
        while not os.path.exists(os.path.join(os.environ["GATES"], stage)):
            time.sleep(0.05)
"""


def zipped(source):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("handler.py", source)
    return content.getvalue()


def test_status_follows_a_cold_start_and_later_pods_need_only_the_cache(namespace, tmp_path):
    store = Store(zipped(HANDLERS + GATED))
    store.stalls = 2
    store.stall_at = 10
    namespace.kubectl.apply(claim("weights"))
    with store.serving() as url:
        model = {"uri": f"{url}/model.zip", "handler": "handler.py:Gated", "cache": {"claimName": "weights"}}
        spec = {"model": model, "pod": {"env": [{"name": "GATES", "value": str(tmp_path)}]}}
        namespace.apply(**spec)
        for stage in ("Downloading", "Loading", "Warming"):
            namespace.wait(lambda service, stage=stage: condition(service, "Ready").get("reason") == stage)
            store.released.set()
            (tmp_path / stage).touch()
        namespace.wait(lambda service: service["status"]["revisions"][0]["pin"].get("version"))

    namespace.kubectl.run("delete", "pods", "--selector=slicewise.dev/service=m")
    namespace.wait(is_settled)
    assert namespace.infer()[1] == 200


def answering(number):
    model = f"    def predict(self, inputs):\n        return {{'y': inputs['x'] + {number}}}\n"
    return zipped(HANDLERS + "class Model(Good):\n" + model)


def test_a_changed_store_changes_no_answer_until_it_is_rolled_out(namespace):
    def answers():
        body = {"inputs": [tensor("x", "FP32", [1], [0.0])]}
        return {outputs(namespace.post("/v2/models/m/infer", body).json())["y"][0] for _ in range(20)}

    def restarts():
        return [pod["status"]["containerStatuses"][0]["restartCount"] for pod in namespace.pods()]

    store = Store(answering(1))
    namespace.kubectl.apply(claim("weights"))
    with store.serving() as url:
        model = {"uri": f"{url}/$(HOME)/model.zip", "handler": "handler.py:Model", "cache": {"claimName": "weights"}}
        spec = {"model": model, "rollout": {"strategy": "Immediate"}}
        (first,) = namespace.serve(**spec)["status"]["revisions"]
        first_pods = namespace.pod_uids()
        store.content = answering(2)
        store.tag = "2"

        namespace.serve(**spec, replicas=2)
        assert (answers(), restarts()) == ({1}, [0, 0])
        assert first_pods < namespace.pod_uids()
        assert first["pin"]["version"] in namespace.event("SourceChanged")["message"]

        namespace.apply(**spec, replicas=0)
        until(lambda: not namespace.pods())
        namespace.restart_operator()
        namespace.serve(**spec, replicas=1)
        assert answers() == {1}

        assert namespace.slicewise("retry", "m").returncode == 0
        service = namespace.wait(lambda service: is_settled(service) and "rollout" in service["status"])
        assert service["status"]["revisions"][0]["name"] != first["name"]
        assert (answers(), condition(service, "SourceChanged")) == ({2}, {})


def test_a_model_is_served_from_a_claim(namespace, tmp_path):
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model/handler.py").write_text(HANDLERS)
    name = namespace.kubectl.namespace
    volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(tmp_path)}}
    namespace.kubectl.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume}
    )
    namespace.kubectl.apply(claim("weights") | {"spec": claim("weights")["spec"] | {"volumeName": name}})
    namespace.serve(model={"uri": "pvc://weights/my model", "handler": "handler.py:Good"})
    assert namespace.infer()[1] == 200


@pytest.mark.local_cluster
def test_weights_in_an_image_are_served_and_status_has_the_phases_of_the_start(namespace):
    (revision,) = namespace.serve(model={"uri": f"oci://{MODEL_IMAGE}"})["status"]["revisions"]
    assert outputs(namespace.post("/v2/models/m/infer", ONES).json()) == {"y": [7]}
    assert revision["startup"]["imports"] > 0
    assert "imports" in namespace.slicewise("status", "m").stdout
