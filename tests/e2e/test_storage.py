import io
import zipfile

import pytest

from tests.support.cluster import HANDLERS, condition, is_settled
from tests.support.stores import Store

pytestmark = pytest.mark.local_cluster

CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "weights"},
    "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
}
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
    store.stalls, store.stall_at = 2, 10
    namespace.kubectl.apply(CLAIM)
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


def test_a_model_is_served_from_a_claim(namespace, tmp_path):
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model/handler.py").write_text(HANDLERS)
    name = namespace.kubectl.namespace
    volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(tmp_path)}}
    namespace.kubectl.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume}
    )
    namespace.kubectl.apply(CLAIM | {"spec": CLAIM["spec"] | {"volumeName": name}})
    namespace.serve(model={"uri": "pvc://weights/my model", "handler": "handler.py:Good"})
    assert namespace.infer()[1] == 200
