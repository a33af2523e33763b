"""Checks every flag and variable that we give vLLM against a list, and both against the pinned release itself."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from slicewise.local import chart
from slicewise.local.agent import images
from slicewise.policy.pods.vllm import RESERVED_FLAGS, RUNNERS, VllmImages, given_flags
from slicewise_common.vllm_sidecar import CONFIG_FILE
from slicewise_server.vllm import configuration, crash_report, parsers
from slicewise_server.vllm.checkpoint import ModelCheckpoint
from tests.support.models.vllm_files import model_folder
from tests.support.operator.chart import operator_arguments, rendered
from tests.support.operator.scenario import Scenario
from tests.support.operator.vllm_pods import OFFERS, group_pods, variables_of, vllm_pod
from tests.support.servers import vllm_release, vllm_stand_in

SPECS = [
    {},
    {"model": {"uri": "s3://bucket/m", "trustRemoteCode": True, "cache": {"claimName": "c"}}},
    {"gpu": {"profile": "1g.10gb"}, "server": {"compile": False, "batching": {"maxSize": 8}}},
    *({"gpu": {"count": 2}, "server": {"parallelism": each}} for each in ("tensor", "pipeline")),
    *({"gpu": {"count": 1}, "server": {"precision": each}} for each in ("fp32", "fp16", "bf16")),
    *({"model": {"uri": "hf://org/name", "task": each}} for each in RUNNERS if each),
]
MODELS = [
    *({"model_type": each} for each in parsers.BY_MODEL_TYPE),
    *({"template": " ".join(markers)} for markers, _ in parsers.BY_MARKERS),
    {"template": "add_generation_prompt <think>"},
    {"template": "add_generation_prompt <think>", "model_type": "olmo3"},
    {"template": "add_generation_prompt enable_thinking is true <think>"},
]


@pytest.fixture(scope="module")
def containers():
    group = Scenario(OFFERS, server={"engine": "vllm"}, gpu={"count": 2, "nodes": 2}).stable
    return [pod["spec"]["containers"][0] for pod in (*(vllm_pod(**spec) for spec in SPECS), *group_pods(group))]


@pytest.fixture(scope="module")
def command_lines(containers, tmp_path_factory):
    """Each spec with one model, each model with one spec, and the line of the local cluster."""
    files = []
    for model in MODELS:
        folder = model_folder(tmp_path_factory.mktemp("vllm") / "model", **model)
        checkpoint = ModelCheckpoint(folder, json.loads((folder / "config.json").read_text()))
        configuration.write(folder, configuration.options(checkpoint, None, 2048))
        files.append(str(folder / CONFIG_FILE))
    own = [[each.replace("$(LWS_WORKER_INDEX)", "1") for each in container["args"][2:]] for container in containers]
    own.append([*own[0], *images.VLLM_CPU_FLAGS])
    return [["--config", files[0], *each] for each in own] + [["--config", file, *own[0]] for file in files]


def test_every_flag_and_variable_is_on_the_list_and_the_list_has_no_others(command_lines, containers):
    written = set()
    for line in command_lines:
        vllm_stand_in.parse(line)
        written |= given_flags(line).keys() | json.loads(Path(line[1]).read_text()).keys()
    assert written == vllm_release.FLAGS.keys()
    variables = {
        name for container in containers for name in variables_of(container)
    } | images.VLLM_CPU_ENVIRONMENT.keys()
    assert sorted(name for name in variables if name.startswith("VLLM_")) == vllm_release.VARIABLES


def test_the_chart_and_the_operator_pin_the_release_of_the_list():
    def images_of(**values):
        flags = given_flags(operator_arguments(rendered(**values)))
        return flags["vllm-image"], flags["vllm-cpu-image"]

    assert {image.rpartition(":v")[2] for image in VllmImages()} == {vllm_release.VERSION}
    assert tuple(chart.default_values()["vllm"].values()) == VllmImages()
    # `helm upgrade --reuse-values` from an earlier chart has no such values.
    mirrored = tuple(image.replace("docker.io", "mirror.example") for image in VllmImages())
    assert images_of(vllm=None, imageRegistry="mirror.example") == mirrored


@pytest.mark.skipif(not vllm_release.PYTHON, reason="SLICEWISE_TEST_VLLM_PYTHON names no vLLM")
def test_the_pinned_release_accepts_all_of_it(command_lines, tmp_path):
    lines = [*command_lines]
    for name, kind in vllm_release.FLAGS.items():
        if isinstance(kind, list):
            lines += [[*command_lines[0], f"--{name}={choice}"] for choice in kind]
    asked = {"command_lines": lines, "architectures": sorted(configuration.LORA_ARCHITECTURES)}
    command = [vllm_release.PYTHON, Path(__file__).with_name("ask_release.py"), tmp_path / "answer.json"]
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": ""}
    subprocess.run(command, input=json.dumps(asked), text=True, env=environment, check=True, timeout=600)
    release = json.loads((tmp_path / "answer.json").read_text())

    assert release["version"] == vllm_release.VERSION
    assert {*vllm_release.FLAGS, *RESERVED_FLAGS} <= set(release["flags"])
    # A user's flag is refused if it is the start of a reserved one.
    others = set(release["flags"]) - RESERVED_FLAGS.keys()
    assert not [name for name in others if any(each.startswith(name) for each in RESERVED_FLAGS)]
    assert set(vllm_release.VARIABLES) <= set(release["variables"])
    assert set(vllm_release.TOOL_PARSERS) <= set(release["tool_parsers"])
    assert set(vllm_release.REASONING_PARSERS) <= set(release["reasoning_parsers"])
    assert release["with_lora"] == asked["architectures"]
    source = "".join(file.read_text() for file in Path(release["folder"], "v1").rglob("*.py"))
    assert not [
        words for words in (*crash_report.FATAL_MESSAGES, *crash_report.TOO_LITTLE_MEMORY) if words not in source
    ]
