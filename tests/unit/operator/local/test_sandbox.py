from pathlib import Path

from slicewise.local.agent.images import Image
from slicewise.local.agent.sandbox import Sandbox, SandboxHost
from slicewise.local.host.home import Home


async def test_references_to_variables_are_expanded_as_the_kubelet_does(tmp_path):
    written = {"MODEL": "org/name", "MODEL_DIR": "$(MODEL)/$(LATER)", "LATER": "x"}
    container = {
        "name": "c",
        "env": [{"name": name, "value": value} for name, value in written.items()],
        "args": ["$(MODEL)", "$$(MODEL)", "a$$b$c", "$(UNKNOWN)"],
    }
    pod = {"metadata": {"name": "p", "namespace": "n", "uid": "u"}, "spec": {"containers": [container]}}
    sandbox = Sandbox(SandboxHost(None, Home(tmp_path), None, lambda _: None, lambda _: None), pod, "127.0.0.9", [])
    environment = await sandbox.environment(container, image := Image(Path("/bin"), "sh"))
    assert environment["MODEL_DIR"] == "org/name/$(LATER)"
    assert sandbox.command(container, image, environment)[1:] == ["org/name", "$(MODEL)", "a$b$c", "$(UNKNOWN)"]
