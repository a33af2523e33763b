import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicewise_server.errors import BadRequestError
from slicewise_server.protocols.v2_json import decode, encode
from slicewise_server.tensors import DTYPES
from tests.support.http import tensor


def request(*tensors, **fields):
    return decode(json.dumps({"inputs": tensors, **fields}).encode())


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_comes_back_as_it_went_in(datatype):
    data = {"BOOL": [True, False], "BYTES": ["é", ""]}.get(datatype, [1, 2])
    sent = tensor("x", datatype, [2, 1], data)
    message = request(sent, id="7")
    assert json.loads(encode("m", message, message.inputs)) == {"model_name": "m", "id": "7", "outputs": [sent]}


def test_data_may_be_nested():
    assert request(tensor("x", "INT32", [2, 2], [[1, 2], [3, 4]])).inputs["x"].tolist() == [[1, 2], [3, 4]]


def test_only_the_outputs_asked_for_are_sent():
    message = request(tensor("x", "BOOL", [1], [True]), tensor("y", "BOOL", [1], [True]), outputs=[{"name": "y"}])
    assert [output["name"] for output in json.loads(encode("m", message, message.inputs))["outputs"]] == ["y"]


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (tensor("x", "FLOAT", [1], [1]), "'datatype'"),
        (tensor("x", "FP32", [-1], [1]), "'shape'"),
        (tensor("x", "FP32", [3], [1]), "needs 3 values, not 1"),
        (tensor("x", "FP32", [2, 2], [[1], [2, 3, 4]]), "nested lists"),
        (tensor("x", "FP32", [1], ["1"]), "not FP32"),
        (tensor("x", "INT64", [1], [1.5]), "not INT64"),
        (tensor("x", "UINT8", [1], [256]), "out of range"),
        (tensor("x", "FP16", [1], [1e10]), "out of range"),
        (tensor("x", "BYTES", [1], [None]), "not BYTES"),
    ],
)
def test_a_bad_tensor_is_named(sent, complaint):
    with pytest.raises(BadRequestError, match=f"input 'x'.*{complaint}"):
        request(sent)


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "inputs"]), inner),
    max_leaves=6,
)
SHAPES = st.lists(st.integers(0, 2) | st.integers(), max_size=4)


@given(st.builds(tensor, st.just("x") | ANY, st.sampled_from(list(DTYPES)) | ANY, SHAPES | ANY, ANY), ANY)
def test_any_message_is_decoded_or_refused(sent, outputs):
    with suppress(BadRequestError):
        assert list(request(sent, outputs=outputs).inputs[sent["name"]].shape) == sent["shape"]
