import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from slicewise_common.members import MemberEntry
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.engines.gpu import offloading
from slicewise_server.pool.activity import Crash
from slicewise_server.pool.failures import MemberFailures
from slicewise_server.pool.footprint import Footprint, HeapMeter, ModelFiles
from slicewise_server.pool.member import Member, Tier
from slicewise_server.pool.memory import PoolMemory
from slicewise_server.pool.settings import PoolSettings

LAYER_BYTES = 4 * 16 * 16


def layer():
    return torch.nn.Linear(16, 16, bias=False)


def test_offloaded_weights_free_their_memory_and_come_back_tied():
    network = torch.nn.Sequential(layer(), layer(), layer())
    network[1].weight = network[0].weight
    task = SimpleNamespace(forward=lambda batch: network(batch))
    expected = task.forward(torch.ones(16))
    assert offloading.tensor_bytes(task, "cpu") == 2 * LAYER_BYTES

    weights = offloading.OffloadedWeights(task, "cpu")
    assert (weights.size, offloading.tensor_bytes(task, "cpu")) == (2 * LAYER_BYTES, 0)
    weights.restore()
    assert torch.equal(task.forward(torch.ones(16)), expected)
    assert offloading.tensor_bytes(task, "cpu") == 2 * LAYER_BYTES


async def loaded(memory, requests, task):
    """The CPU stands in for the GPU."""
    member = Member(MemberEntry(revision="r", service="s", uri="u"), load_seconds=1, footprint=Footprint(LAYER_BYTES))
    await memory.reserve(member, member.footprint)
    member.model = SimpleNamespace(task=task, stop=lambda: None, offloaded=None)
    member.tier = Tier.DEVICE
    for _ in range(requests):
        member.count_request()
    return member


async def test_the_least_valuable_member_goes_to_the_host_and_from_there_to_disk():
    memory = PoolMemory(Footprint(2 * LAYER_BYTES, LAYER_BYTES), "cpu", on_evicted=lambda _: None)
    members = [await loaded(memory, requests, layer()) for requests in (9, 1, 2, 3)]
    assert [each.tier for each in members] == [Tier.DEVICE, Tier.DISK, Tier.HOST, Tier.DEVICE]
    assert memory.used == memory.capacity

    waking = members[2]
    waking.transition = object()
    await memory.restore(waking)
    assert waking.model.task(torch.ones(16)).shape == (16,)
    assert memory.used.fits_in(memory.capacity)


async def test_a_member_whose_weights_are_not_torchs_goes_straight_to_disk():
    memory = PoolMemory(Footprint(LAYER_BYTES, 10 * LAYER_BYTES), "cpu", on_evicted=lambda _: None)
    first = await loaded(memory, 1, object())
    await loaded(memory, 1, layer())
    assert (first.tier, first.model, memory.used) == (Tier.DISK, None, Footprint(LAYER_BYTES))


@pytest.mark.parametrize(
    ("crashes", "blamed"),
    [
        ([Crash({"a"}, "crashed")], "a"),
        ([Crash({"a"}, None)], ""),
        ([Crash({"a", "b"}, "froze")], ""),
        ([Crash({"a", "b"}, None), Crash({"a", "c"}, None)], "a"),
    ],
)
def test_a_member_is_blamed_for_a_crash_only_on_good_evidence(tmp_path, crashes, blamed):
    for crash in crashes:
        MemberFailures(tmp_path).blame(crash)
    assert "".join(filter(MemberFailures(tmp_path).is_set_aside, "abc")) == blamed


@pytest.mark.parametrize("code", [{"handler": "h.py:Model"}, {"allow_pickle": True}, {"trust_remote_code": True}])
def test_a_pool_runs_no_code_of_its_members_unless_it_is_told_to(tmp_path, code):
    settings = PoolSettings(members_file=tmp_path, folder=tmp_path, cache=tmp_path)
    with pytest.raises(LoadError, match="set allowCode"):
        settings.of_member(MemberEntry(revision="r", service="s", uri="u", **code), None)


FORKS_SAFELY = """
import os, torch

def is_available():
    assert os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
    return True

torch.cuda.is_available = is_available
torch.cuda._lazy_init = lambda: os._exit(1)
from slicewise_server.pool.server import import_libraries
import_libraries()
"""


def test_the_process_that_forks_the_servers_never_starts_cuda():
    subprocess.run([sys.executable, "-c", FORKS_SAFELY], check=True)


def test_a_runtime_that_allocates_far_more_than_its_file_is_counted_by_what_it_allocated():
    files, settings = ModelFiles(weights=2**20, tokenizer=0), ModelSettings(name="m", uri="file:///m")
    estimated = files.measure(object(), settings, "cpu", heap_growth=0)
    heap = HeapMeter()
    allocated = bytearray(64 * 2**20)
    measured = files.measure(object(), settings, "cpu", heap.growth())
    assert measured.host == pytest.approx(len(allocated), rel=0.1)
    assert files.measure(object(), settings, "cpu", heap_growth=estimated.host + 2**20) == estimated
