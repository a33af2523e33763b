import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
import torch
import transformers
import urllib3
from open_inference.grpc import protocol
from open_inference.grpc.service import GRPCInferenceServiceStub

from tests.support.http import outputs, texts
from tests.support.servers.model_server import tiny_model, write_handler
from tests.support.servers.pool import numbered_model, pool_server
from tests.support.waiting import until

MIB = 2**20


@pytest.fixture(scope="module")
def shared_pool(tmp_path_factory):
    with pool_server(tmp_path_factory.mktemp("pool"), "--memory=24Mi", "--allow-code") as pool:
        yield pool


@pytest.fixture
def pool(shared_pool):
    shared_pool.list()
    return shared_pool


def numbered(folder, numbers, size=4):
    return [{"service": f"m{each}", "uri": numbered_model(folder / str(each), each, size)} for each in numbers]


def handler(folder, name, body):
    (folder / name).mkdir()
    return {"service": name, **write_handler(folder / name, body)}


def test_each_answer_comes_from_its_own_model_while_many_are_evicted(pool, tmp_path):
    pool.list(*numbered(tmp_path, range(30), size=2 * MIB))
    asked = random.Random(0).choices(range(30), k=300)
    evicted = pool.metric("evictions_total")
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(lambda number: pool.number(f"m{number}"), asked)) == asked
    assert pool.metric("evictions_total") > evicted + 25
    assert 0 < pool.metric("used_bytes") <= 24 * MIB


def test_a_model_in_demand_stays_loaded_while_others_pass_through(pool, tmp_path):
    pool.list(*numbered(tmp_path, range(20), size=2 * MIB))
    for _ in range(200):
        pool.number("m0")
    for number in range(1, 20):
        assert "cold" in pool.post(f"m{number}").headers["Server-Timing"]
    assert "cold" not in pool.post("m0").headers["Server-Timing"]


def test_busy_models_that_do_not_fit_together_take_turns(pool, tmp_path):
    pool.list(*numbered(tmp_path, range(3), size=8 * MIB))
    asked = [0, 1, 2] * 2
    with ThreadPoolExecutor(len(asked)) as threads:
        answers = threads.map(lambda number: {pool.number(f"m{number}") for _ in range(30)}, asked)
        assert list(answers) == [{number} for number in asked]


def test_the_header_chooses_among_revisions_and_reaches_no_other_service(pool, tmp_path):
    one, two, other = numbered(tmp_path, [1, 2, 3])
    pool.list(one | {"service": "a", "revision": "a-1"}, two | {"service": "a", "revision": "a-2"}, other)
    assert [pool.number("a", "a-1"), pool.number("a", "a-2")] == [1, 2]
    assert [pool.post("a").status, pool.post("a", revision="m3").status, pool.post("none").status] == [400, 404, 404]

    contents = {"fp32_contents": [1]}
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": contents}]
    with grpc.insecure_channel(pool.url.removeprefix("http://")) as channel:
        request = protocol.ModelInferRequest(model_name="a", inputs=inputs)
        reply = GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=[("slicewise-member", "a-2")])
    assert memoryview(reply.raw_output_contents[0]).cast("f")[0] == 2


def test_an_evicted_member_comes_back_with_the_weights_that_it_had(pool, tmp_path):
    entries = numbered(tmp_path, [1, 2], size=8 * MIB)
    pool.list(*entries)
    assert [pool.number("m1"), pool.number("m2")] == [1, 2]
    numbered_model(tmp_path / "1", 7)
    assert pool.number("m1") == 1
    until(lambda: pool.members()["m1"].get("source") not in (None, pool.members()["m1"]["weights"]))

    pool.list(entries[0] | {"id": "made again"})
    assert pool.number("m1") == 7


def test_a_member_follows_a_pin_to_other_weights(pool, tmp_path):
    (entry,) = numbered(tmp_path, [1])
    pool.list(entry)
    pool.number("m1")
    pool.list(entry | {"version": "sha256:another"}, *numbered(tmp_path, [2]))
    assert pool.post("m1").status == 503
    assert "pinned to the weights sha256:another" in pool.failure("m1")["message"]


def test_new_members_are_checked_without_a_request_and_a_mended_one_recovers(pool, tmp_path):
    (good,) = numbered(tmp_path, [1])
    (large,) = numbered(tmp_path, [2], size=32 * MIB)
    missing = {"service": "missing", "uri": f"file://{tmp_path}/missing"}
    claim = {"service": "claim", "uri": "pvc://models/a"}
    pool.list(*(each | {"needs_check": True} for each in (good, large, missing, claim)))
    assert until(lambda: pool.members()["m1"].get("weights"))
    assert "raise memory in the ModelPool" in pool.failure("m2")["message"]
    assert "do not mount pvc://models/a" in pool.failure("claim")["message"]
    assert "does not exist" in pool.failure("missing")["message"]
    assert b"is set aside" in pool.post("m2").data

    numbered_model(tmp_path / "missing", 5)
    until(lambda: "failure" not in pool.members()["missing"])
    assert pool.number("missing") == 5


def test_handlers_get_their_own_modules_of_the_same_name(pool, tmp_path):
    entries = []
    for number in (1, 2):
        entry = handler(tmp_path, f"h{number}", "def predict(self, batch):\n    return {'y': batch['x'] * NUMBER}")
        folder = tmp_path / f"h{number}"
        (folder / "handler.py").write_text("from parts.constants import NUMBER\n" + (folder / "handler.py").read_text())
        (folder / "parts").mkdir()
        (folder / "parts/constants.py").write_text(f"NUMBER = {number}")
        entries.append(entry)
    pool.list(*entries)
    assert [pool.number("h1"), pool.number("h2")] == [1, 2]


def test_a_tiny_member_does_not_take_the_cpu_threads_of_one_that_needs_them(pool, tmp_path):
    body = """
    def predict(self, batch):
        import time
        started = time.thread_time()
        while time.thread_time() < started + 0.01:
            pass
        return {"y": batch["x"] * torch.get_num_threads()}
    """
    pool.list(handler(tmp_path, "early", body), handler(tmp_path, "late", body), *numbered(tmp_path, [1]))
    all_threads = pool.number("early")
    assert all_threads > 1 or torch.get_num_threads() == 1
    for name in ("early", "late"):
        assert pool.number("m1") == 1
        assert pool.number(name) == all_threads


def test_others_are_answered_while_one_member_holds_the_thread(pool, tmp_path):
    body = """
    def predict(self, batch):
        import time
        (self.folder / "began").touch()
        while not (self.folder / "go").exists():
            time.sleep(0.01)
        return {"y": batch["x"]}
    """
    quick = handler(tmp_path, "quick", "def predict(self, batch):\n    return {'y': batch['x'] * 2}")
    pool.list(handler(tmp_path, "slow", body), quick)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(pool.number, "slow")
        until((tmp_path / "slow/began").exists)
        assert pool.number("quick") == 2
        (tmp_path / "slow/go").touch()
        assert held.result() == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [("import ctypes; ctypes.string_at(0)", "crashed with SIGSEGV"), ("import os; os._exit(0)", "exited with code 0")],
)
def test_a_member_that_ends_the_process_is_set_aside_and_the_others_carry_on(pool, tmp_path, fault, words):
    pool.list(handler(tmp_path, "bad", f"def predict(self, batch):\n    {fault}"), *numbered(tmp_path, [3]))
    assert pool.number("m3") == 3
    with suppress(urllib3.exceptions.HTTPError):
        pool.post("bad")
    failure = pool.failure("bad")
    assert (failure["kind"], words in failure["message"]) == ("Crashed", True)
    assert (pool.post("bad").status, pool.number("m3")) == (503, 3)
    assert "failure" not in pool.members()["m3"]


def test_a_member_whose_load_hangs_is_set_aside(pool, tmp_path):
    (tmp_path / "stuck").mkdir()
    (tmp_path / "stuck/handler.py").write_text("import threading\nthreading.Event().wait()")
    stuck = {"service": "stuck", "uri": f"file://{tmp_path}/stuck", "handler": "handler.py:Model"}
    (other,) = numbered(tmp_path, [3])
    pool.list(other)
    assert pool.number("m3") == 3
    pool.list(stuck | {"load_timeout": 0.2, "needs_check": True}, other)
    assert pool.failure("stuck")["kind"] == "Hung"
    until(lambda: pool.metric("loads_total") == 0)
    assert pool.number("m3") == 3


def test_checkpoints_in_any_precision_answer_as_their_library_does(pool, tmp_path):
    folder = tiny_model(tmp_path / "bert")
    causal = tiny_model(tmp_path / "causal", "BertLMHeadModel", is_decoder=True)
    half = {"service": "half", "uri": folder, "precision": "bf16"}
    pool.list({"service": "full", "uri": folder}, half, {"service": "chat", "uri": causal, "task": "text-generation"})
    (expected,) = transformers.pipeline("text-classification", folder)("Superb.")
    for name, tolerance in (("half", 0.05), ("full", 1e-5)):
        answer = outputs(pool.post(name, texts("Superb.")).json())
        assert (answer["label"], answer["score"]) == (
            [expected["label"]],
            [pytest.approx(expected["score"], tolerance)],
        )
    assert pool.post("chat", texts("Hello")).status == 503
    assert "needs pods of its own" in pool.failure("chat")["message"]
