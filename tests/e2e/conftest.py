"""These tests run on the cluster that SLICEWISE_TEST_KUBECONFIG names, or else on a local one of their own.

A cluster of yours must have the chart installed in slicewise-system, and Service addresses that are reachable from
here. The tests restart its operator.
"""

import json
import os
from pathlib import Path

import pytest

from slicewise.local import chart, cluster
from slicewise.local.agent import images
from slicewise.local.host import tools
from slicewise.local.host.home import Home
from slicewise.local.kubectl import Kubectl
from tests.support.operator.namespace import Namespace
from tests.support.servers import vllm_stand_in
from tests.support.servers.pool import MODEL_IMAGE, numbered_model

GIVEN = os.environ.get("SLICEWISE_TEST_KUBECONFIG")


def pytest_runtest_setup(item):
    if GIVEN and item.get_closest_marker("local_cluster"):
        pytest.skip("needs the local cluster")


@pytest.fixture(scope="session")
def kubeconfig(tmp_path_factory):
    tools.install()
    if GIVEN:
        yield Path(GIVEN)
        return
    os.environ[images.VLLM_VARIABLE] = str(vllm_stand_in.install(tmp_path_factory.mktemp("vllm")))
    model_image = tmp_path_factory.mktemp("image")
    numbered_model(model_image / "models", 7)
    os.environ[images.EXTRA_IMAGES_VARIABLE] = json.dumps({MODEL_IMAGE: str(model_image)})
    home = Home(tmp_path_factory.mktemp("cluster").resolve())
    cluster.up(home, outlive_caller=False)
    yield home.kubeconfig
    cluster.down(home)


@pytest.fixture
def system(kubeconfig):
    return Kubectl(kubeconfig, chart.NAMESPACE)


@pytest.fixture
def namespace(kubeconfig):
    namespace = Namespace.create(kubeconfig)
    yield namespace
    kubectl = namespace.kubectl
    kubectl.run("delete", "infsvc", "--all")  # A namespace takes some seconds to start emptying.
    kubectl.run("delete", "namespace", kubectl.namespace, "--wait=false", "--ignore-not-found")
