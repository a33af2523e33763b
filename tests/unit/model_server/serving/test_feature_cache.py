import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from slicewise_server.core import limits
from slicewise_server.core.errors import BadRequestError, LoadError, RowCountError
from slicewise_server.core.tensors import objects, strings
from slicewise_server.fairness.context import RequestContext
from slicewise_server.tasks.images.decoding import EncodedImage
from tests.support.models.language import tiny_language_model
from tests.support.models.media import image_file
from tests.support.servers.model_server import served, tiny_model, write_handler

CACHED = {"feature_cache_bytes": 2**20}
# `seen` says how many rows the model had been given before each row.
COUNTING = """
seen = 0

def predict(self, inputs):
    first = self.seen
    self.seen += len(inputs["x"])
    return {"y": 2 * inputs["x"], "seen": torch.arange(first, self.seen)}
"""
FINISH = "\ndef finish(self, outputs):\n    return {'y': outputs['y'][:1]}\n"
LONG = "a long story " * 400


async def ask(server, rows, dtype="float32", **context):
    answer = await server.model.infer({"x": np.array(rows, dtype)}, {}, RequestContext(**context))
    np.testing.assert_array_equal(answer.outputs["y"], 2 * np.array(rows))
    return answer.outputs["seen"].tolist()


async def test_only_new_rows_reach_the_model_and_each_of_them_once(tmp_path):
    async with served(**write_handler(tmp_path, COUNTING), **CACHED) as server:
        assert await ask(server, [1, 2, 1]) == [0, 1, 0]
        assert await ask(server, [3, 2, 1, 4]) == [2, 1, 0, 3]
        assert await ask(server, [4]) == [3]
        exposition = server.model.metrics.exposition().decode()
    assert re.findall(r'feature_cache_rows_total\{.*"(\w+)"\} (\S+)', exposition) == [("hit", "4.0"), ("miss", "4.0")]


async def test_another_key_type_or_shape_is_another_row(tmp_path):
    async with served(**write_handler(tmp_path, COUNTING), **CACHED) as server:
        answers = [
            await ask(server, [0]),
            await ask(server, [0], cache_scope=b"another key"),
            await ask(server, [0], "int32"),
            await ask(server, [[0]]),
        ]
    assert answers == [[0], [1], [2], [3]]


async def test_a_request_can_bypass_it_and_a_reply_tells_of_a_hit(tmp_path):
    async with served(**write_handler(tmp_path, COUNTING), **CACHED) as server:

        async def post(**headers):
            async with server.session.post("/v1/models/m:predict", json={"instances": [1]}, headers=headers) as reply:
                (row,) = (await reply.json())["predictions"]
                return row["seen"], reply.headers["Server-Timing"].endswith(", cached")

        bypass = {"Cache-Control": "no-cache"}
        answers = [await post(**bypass), await post(), await post(**bypass), await post()]
    assert answers == [(0, False), (1, False), (2, False), (1, True)]


async def test_the_least_recent_rows_are_evicted_at_its_size(tmp_path):
    async with served(**write_handler(tmp_path, COUNTING), feature_cache_bytes=2500) as server:
        await ask(server, [1, 2, 3])
        await ask(server, [1])
        await ask(server, [4])
        assert await ask(server, [1, 2]) == [0, 4]
        assert await ask(server, [[5] * 1000] * 2) == [5, 5]


async def test_a_repeated_row_counts_against_the_limit_on_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTPUT_BYTES", 100)
    async with served(**write_handler(tmp_path, COUNTING), **CACHED) as server:
        with pytest.raises(BadRequestError, match="outputs may have"):
            await ask(server, [1] * 100)


async def test_embeddings_keep_their_usage_truncation_and_parameters(tmp_path):
    async with served(uri=tiny_model(tmp_path, "BertModel"), **CACHED) as server:

        async def embed(texts, may_use_cache=True, **parameters):
            context = RequestContext(may_use_cache=may_use_cache)
            return await server.model.infer({"text": strings(texts)}, parameters, context)

        await embed([LONG, "a cat"])
        texts = ["a dog", "a cat", LONG]
        for parameters in ({}, {"normalize": True}):
            found = await embed(texts, **parameters)
            expected = await embed(texts, may_use_cache=False, **parameters)
            np.testing.assert_allclose(found.outputs["embedding"], expected.outputs["embedding"], atol=1e-5)
            assert (found.sizes, found.truncated_rows, bool(found.untimed_because)) == (
                expected.sizes,
                [2],
                not parameters,
            )
        with pytest.raises(BadRequestError, match="truncate"):
            await embed([LONG], truncate=False)


async def test_a_rerankers_row_is_its_query_and_its_text(tmp_path):
    async with served(uri=tiny_model(tmp_path, num_labels=1), **CACHED) as server:

        async def scores(queries, texts):
            answer = await server.model.infer({"query": strings(queries), "text": strings(texts)}, {})
            return answer.outputs["score"].tolist(), answer.untimed_because == b"cached"

        (cat, dog), _ = await scores(["pets"], ["cat", "dog"])
        assert await scores(["pets"], ["dog"]) == ([dog], True)
        (other, again), _ = await scores(["taxes", "pets"], ["cat", "cat"])
    assert again == cat != other


@pytest.mark.parametrize(("addition", "reason"), [("cacheable = False\n", "cacheable"), (FINISH, "independent_rows")])
async def test_a_handler_whose_rows_may_change_is_refused(tmp_path, addition, reason):
    with pytest.raises(LoadError, match=reason):
        async with served(**write_handler(tmp_path, COUNTING + addition), **CACHED):
            pass


async def test_a_handler_that_mixes_rows_despite_its_word_gets_an_error(tmp_path):
    async with served(**write_handler(tmp_path, f"{COUNTING}{FINISH}independent_rows = True\n"), **CACHED) as server:
        with pytest.raises(RowCountError, match="one row of the output 'y'"):
            await ask(server, [1, 2])


async def test_a_language_model_is_refused(tmp_path):
    with pytest.raises(LoadError, match="prefix cache"):
        async with served(uri=tiny_language_model(tmp_path), **CACHED):
            pass


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    torch.manual_seed(0)
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, num_labels=5)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
    return str(folder)


@pytest.fixture
def decode():
    with mock.patch.object(EncodedImage, "decode", autospec=True, side_effect=EncodedImage.decode) as spy:
        yield spy


async def classify(server, file, parameters, **context):
    answer = await server.model.infer({"image": objects([file])}, parameters, RequestContext(**context))
    return {name: array.tolist() for name, array in answer.outputs.items()}


async def test_an_image_with_other_parameters_is_not_decoded_again_unless_its_key_differs(image_model, decode):
    red = image_file(Image.new("RGB", (9, 9), "red"))
    async with served(uri=image_model, feature_cache_bytes=2**22) as server:
        first = await classify(server, red, {"top_k": 1})
        second = await classify(server, red, {"top_k": 3})
        assert decode.call_count == 1
        assert second != first
        assert second == await classify(server, red, {"top_k": 3}, may_use_cache=False)
        await classify(server, red, {"top_k": 1}, cache_scope=b"another key")
        assert decode.call_count == 3


async def test_a_prepared_image_does_not_lift_the_refusal_to_cut_it(image_model):
    frames = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue")]
    film = image_file(frames[0], "GIF", save_all=True, append_images=frames[1:])
    async with served(uri=image_model, feature_cache_bytes=2**22) as server:
        await classify(server, film, {})
        with pytest.raises(BadRequestError, match="truncate"):
            await classify(server, film, {"truncate": False})


async def test_prepared_images_stay_within_the_size_and_evict_no_answer(image_model, decode):
    """The cache has room for one prepared image."""
    files = [image_file(Image.new("RGB", (9, 9), (grey,) * 3)) for grey in range(5)]
    async with served(uri=image_model, **CACHED) as server:
        for file in files * 2:
            await classify(server, file, {})
        assert decode.call_count == len(files)
        assert 2**19 < server.model.metrics.feature_cache_bytes()["used"] <= 2**20
