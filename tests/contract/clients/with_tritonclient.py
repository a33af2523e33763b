"""Run by test_clients.py, in tritonclient's own environment."""

import sys
from importlib import import_module

import numpy as np
from tritonclient.utils import InferenceServerException

transport, address = sys.argv[1:]
triton = import_module(f"tritonclient.{transport}")
client = triton.InferenceServerClient(address)
assert client.is_server_live()
assert client.is_server_ready()
assert client.is_model_ready("m")
assert not client.is_model_ready("other")
assert "slicewise" in str(client.get_server_metadata())
assert "text" in str(client.get_model_metadata("m", "1"))

text = triton.InferInput("text", [2], "BYTES")
text.set_data_from_numpy(np.array(["Superb.", "Très mauvais, awful."], dtype=object))
compression = "compression_algorithm" if transport == "grpc" else "request_compression_algorithm"
for options in ({}, {"outputs": [triton.InferRequestedOutput("label")], compression: "gzip", "request_id": "7"}):
    result = client.infer("m", [text], **options)
    assert result.as_numpy("label").tolist() == [b"POSITIVE", b"NEGATIVE"]
    assert (result.as_numpy("score") is None) == bool(options)

wrong = triton.InferInput("text", [1], "FP16")
wrong.set_data_from_numpy(np.zeros(1, np.float16))
try:
    client.infer("m", [wrong])
except InferenceServerException as error:
    print(error.message())
