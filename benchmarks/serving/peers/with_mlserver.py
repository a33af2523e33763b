import workload
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        self.run = workload.load()
        return True

    async def predict(self, payload):
        (tensor,) = payload.inputs
        rows = NumpyCodec.decode_input(tensor) if workload.NAME == "mlp" else list(tensor.data)
        return InferenceResponse(model_name="m", outputs=[NumpyCodec.encode_output("y", self.run(rows))])
