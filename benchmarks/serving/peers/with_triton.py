import numpy as np
import workload
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

predict = workload.load()
IS_MLP = workload.NAME == "mlp"


@batch
def infer(x):
    return {"y": predict(x if IS_MLP else x[:, 0].tolist())}


batcher = DynamicBatcher(max_queue_delay_microseconds=workload.WAIT_MS * 1000 if workload.BATCH > 1 else 0)
config = TritonConfig(http_address="127.0.0.1", http_port=workload.PORT, allow_grpc=False, allow_metrics=False)
with Triton(config=config) as triton:
    triton.bind(
        model_name="m",
        infer_func=infer,
        inputs=[Tensor(name="x", dtype=np.float32 if IS_MLP else bytes, shape=(-1,))],
        outputs=[Tensor(name="y", dtype=np.float32, shape=(-1,))],
        config=ModelConfig(max_batch_size=workload.BATCH, batcher=batcher),
    )
    triton.serve()
