import asyncio
import json
import re
import threading
from contextlib import suppress
from unittest import mock

import aiohttp
import openai
import psutil
import pytest
import tokenizers
import torch
import urllib3

from slicewise_server.core import limits
from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import Precision
from slicewise_server.generation.detokenizer import Detokenizer
from slicewise_server.generation.runner.model_runner import ModelRunner
from slicewise_server.storage import fit
from tests.support.http import outputs, tensor
from tests.support.models.language import FAMILIES, PROMPTS, SMOL, reference, tiny_language_model
from tests.support.servers.model_server import served, server_process
from tests.support.waiting import eventually, until

GREEDY = {"model": "m", "temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_language_model(tmp_path_factory.mktemp("llama"))


async def complete(server, prompt="Hi", **options):
    status, reply = await server.post(GREEDY | {"prompt": prompt} | options, "/v1/completions")
    return reply["error"] | {"status": status} if "error" in reply else reply["choices"][0] | reply["usage"]


def free_blocks(server):
    blocks = server.model.metrics.cache_blocks()
    return blocks["free"] / blocks["total"]


@pytest.mark.parametrize("family", FAMILIES)
async def test_greedy_text_is_that_of_transformers_in_a_mixed_batch_and_alone_with_its_prefix_reused(tmp_path, family):
    uri = tiny_language_model(tmp_path, family)
    expected = reference(uri, PROMPTS, 24)
    async with served(uri=uri) as server:
        mixed = await asyncio.gather(*(complete(server, each) for each in PROMPTS))
        alone = [await complete(server, each) for each in PROMPTS]
    assert [each["text"] for each in mixed] == [each["text"] for each in alone] == expected
    reused = [each[2]["prompt_tokens_details"]["cached_tokens"] for each in (mixed, alone)]
    assert reused == [0, (len(PROMPTS[2]) - 1) // 16 * 16]


async def test_the_openai_package_chats_with_a_real_model_as_transformers_would():
    chats = [[{"role": "user", "content": each}] for each in ("Name the capital of France.", "Say 素晴らしい twice.")]
    expected = reference(SMOL, chats, 12)
    async with served(uri=f"hf://{SMOL}", precision=Precision.FP32) as server:
        client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0)
        chat = client.chat.completions.create
        asked = {"model": "m", "temperature": 0, "max_completion_tokens": 12}
        whole = await asyncio.gather(*(chat(messages=each, **asked) for each in chats))
        stream = await chat(messages=chats[1], stream=True, stream_options={"include_usage": True}, **asked)
        *parts, last = [each async for each in stream]
        stopped = await chat(messages=chats[0], stop="France", **asked)
        with pytest.raises(openai.BadRequestError, match="'audio' is not supported"):
            await chat(messages=chats[0], audio={"voice": "alloy", "format": "wav"}, **asked)
    assert [each.choices[0].message.content for each in whole] == expected
    assert "".join(each.choices[0].delta.content for each in parts) == expected[1]
    assert (parts[0].choices[0].delta.role, last.usage.total_tokens) == ("assistant", whole[1].usage.total_tokens)
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (
        expected[0].partition("France")[0],
        "stop",
    )


async def test_a_real_model_generates_in_the_half_precision_that_it_is_stored_in():
    async with served(uri=f"hf://{SMOL}") as server:
        assert "Paris" in (await complete(server, "The capital of France is", max_tokens=3))["text"]


async def test_a_seed_gives_the_same_text_in_any_company_and_the_options_take_effect(llama):
    async with served(uri=llama) as server:

        async def text(**options):
            return (await complete(server, **{"temperature": 1.5, "seed": 7} | options))["text"]

        first = await text()
        greedy = await text(temperature=0)
        again, other, unseeded = await asyncio.gather(text(), text(seed=8), text(seed=None))
        assert (again, len({first, other, unseeded, greedy})) == (first, 4)
        assert {await text(top_k=1), await text(top_p=0), await text(min_p=1)} == {greedy}
        assert await text(logit_bias={"32": 100}) == "A" * 24
        assert await text(temperature=0, logit_bias={"32": 20}, frequency_penalty=2) != "A" * 24
        _, several = await server.post(GREEDY | {"prompt": ["Hi", [1, 2]], "n": 2}, "/v1/completions")
        assert [each["text"] == greedy for each in several["choices"]] == [True, True, False, False]
        body = {"inputs": [tensor("text", "BYTES", [1], ["Hi"])], "parameters": {"temperature": 0, "max_tokens": 24}}
        assert outputs((await server.post(body))[1]) == {"text": [greedy]}


async def test_what_is_wrong_or_not_supported_is_refused_by_name(llama):
    faults = {
        "logprobs": 21,
        "echo": "yes",
        "temperature": 3,
        "n": 0,
        "stop": [1],
        "prompt": [999],
        "logit_bias": {"999": 1},
    }
    async with served(uri=llama) as server:
        for name, value in (faults | {"stream": "yes", "temprature": 1}).items():
            error = await complete(server, **{name: value})
            assert (error["status"], error["param"], error["type"]) == (400, name, "invalid_request_error")
        assert (await complete(server, max_tokens=5000))["code"] == "context_length_exceeded"
        assert (await complete(server, model="other"))["code"] == "model_not_found"
        assert "text" in await complete(server, logprobs=None, echo=False, user="u")


async def test_what_does_not_fit_the_cache_waits_or_is_refused_and_its_text_is_the_same(llama, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_SEQUENCES", 8)
    prompts = [f"Number {each} is" for each in range(6)]
    expected = reference(llama, prompts, 60)
    async with served(uri=llama, cache_tokens=128) as server:
        assert [
            each["text"] for each in await asyncio.gather(*(complete(server, each, max_tokens=60) for each in prompts))
        ] == expected
        assert (await complete(server, "a" * 128))["status"] == 400
        assert {
            each.get("status")
            for each in await asyncio.gather(*(complete(server, n=4, max_tokens=100) for _ in range(8)))
        } == {None, 503}
        assert free_blocks(server) == 1


async def test_a_client_that_leaves_frees_its_place_at_once(llama):
    async with served(uri=llama) as server:
        async with server.session.post(
            "/v1/completions", json=GREEDY | {"prompt": "Hi", "max_tokens": 2000, "stream": True}
        ) as reply:
            await reply.content.readline()
            assert free_blocks(server) < 1
        await eventually(lambda: free_blocks(server) == 1)
        assert b'code="499",model="m"} 1' in server.model.metrics.exposition()


async def test_out_of_memory_shrinks_the_step_and_nan_breaks_only_its_own_stream(llama, monkeypatch):
    step = ModelRunner.step
    expected = reference(llama, PROMPTS[2:3], 24)

    def frail(runner, chunks, token_table=None):
        if sum(len(each.tokens) for each in chunks) > 20:
            raise torch.OutOfMemoryError("too large")
        is_broken = chunks[0].start == 5 and len(chunks[0].tokens) == 1
        return step(runner, chunks, token_table) * (torch.nan if is_broken else 1)

    monkeypatch.setattr(ModelRunner, "step", frail)
    async with served(uri=llama) as server:
        async with server.session.post("/v1/completions", json=GREEDY | {"prompt": "Hi", "stream": True}) as reply:
            last = json.loads((await reply.text()).split("data: ")[-1])
        assert (reply.status, "NaN" in last["error"]["message"]) == (200, True)
        assert [(await complete(server, PROMPTS[2]))["text"]] == expected


@pytest.mark.parametrize("parallelism", ["tensor", "pipeline"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.slow
def test_two_ranks_share_the_weights_give_the_same_text_and_fail_together(tmp_path, family, parallelism):
    uri = tiny_language_model(tmp_path, family)
    with server_process("serve", uri, "--name=m", "--gpus=2", f"--parallelism={parallelism}") as (process, url):
        assert process.poll() is None, process.stderr.read()
        replies = [
            urllib3.request("POST", f"{url}/v1/completions", json=GREEDY | {"prompt": prompt}, timeout=120).json()
            for prompt in (PROMPTS, PROMPTS[2])
        ]
        (follower,) = psutil.Process(process.pid).children()
        follower.kill()
        until(lambda: process.poll() is not None, seconds=30)
        log = process.stderr.read()
    expected = reference(uri, PROMPTS, 24)
    assert [each["text"] for reply in replies for each in reply["choices"]] == [*expected, expected[2]]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    shares = [
        int(each) / (tmp_path / "model.safetensors").stat().st_size for each in re.findall(r"holds (\d+) bytes", log)
    ]
    assert (len(shares), max(shares) <= 0.6, process.returncode) == (2, True, 1), log
    assert "rank 1 has ended" in log.splitlines()[-1]


async def test_a_rank_that_hangs_ends_the_server(llama, monkeypatch):
    monkeypatch.setattr(limits, "STEP_SECONDS", 0.5)
    hung = threading.Event()
    followers = mock.Mock(rendezvous=None, broadcast=lambda method, *_: method == "step" and hung.wait())
    monkeypatch.setattr("slicewise_server.generation.task.Followers", lambda *_: followers)

    async def ask():
        async with served(uri=llama, gpus=2) as server:
            with suppress(aiohttp.ClientError):
                await complete(server)

    with pytest.raises(LoadError, match=r"a GPU or a rank hangs: a step took over 0\.5 s"):
        await ask()
    hung.set()


async def test_heads_that_do_not_divide_are_refused_with_the_way_out(llama):
    with pytest.raises(LoadError, match=r"4 attention heads do not divide among 3 GPUs; set server\.parallelism"):
        async with served(uri=llama, gpus=3):
            pass


@pytest.mark.parametrize(("family", "config"), [("bloom", {}), ("gpt_neo", {"num_hidden_layers": 24})])
async def test_a_model_with_an_attention_of_its_own_is_served_as_a_pipeline(tmp_path, family, config):
    async with served(uri=tiny_language_model(tmp_path, family, **config)) as server:
        _, described = await server.get("/v2/models/m")
    assert [each["name"] for each in described["outputs"]] == ["output"]


@pytest.mark.parametrize("text", ["a😀\n\nb", "日本\nx"])
def test_characters_that_are_spelt_in_bytes_come_out_whole(text):
    def decode(tokens):
        return tokenizers.decoders.ByteFallback().decode([f"<0x{each:02X}>" for each in tokens])

    detokenizer = Detokenizer(decode, "語語".encode(), [])
    assert "".join(detokenizer.add(each, is_last=False) for each in text.encode()) == text


async def test_a_model_that_cannot_fit_is_refused_before_its_download(tmp_path, monkeypatch):
    monkeypatch.setattr("slicewise_server.engines.engine.Engine.memory", lambda _: {"total": 100 * 2**20})
    with pytest.raises(LoadError, match=r"take 256 MiB of 100. Ask for gpu.memory: 1Gi, or gpu.count: 4 "):
        async with served(uri=f"hf://{SMOL}", cache=tmp_path):
            pass
    assert list(tmp_path.rglob("*.safetensors")) == []
    fit.GpuMemory(100, 2, Precision.BF16).check({"F32": 100}, 400)


@pytest.mark.parametrize(("text", "told"), [("ab<en", "ab<en"), ("é<e<end>x", "é<e"), ("<end>", "")])
def test_text_is_held_back_while_it_is_half_a_character_or_may_be_a_stop(text, told):
    detokenizer = Detokenizer(lambda tokens: bytes(tokens).decode(errors="replace"), b"Hi", ["<end>"])
    parts = []
    for place, byte in enumerate(text.encode(), 1):
        parts += [] if detokenizer.has_stopped else [detokenizer.add(byte, is_last=place == len(text.encode()))]
    assert "".join(parts) == told
