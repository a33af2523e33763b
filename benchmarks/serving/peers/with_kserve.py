"""KServe's Python server has no batching: its batcher is a sidecar in the cluster."""

import kserve
import workload


class Model(kserve.Model):
    def __init__(self):
        super().__init__("m")
        self.run, self.ready = workload.load(), True

    async def predict(self, payload, headers=None):
        return {"predictions": self.run(payload["instances"]).tolist()}


kserve.ModelServer(http_port=workload.PORT, enable_grpc=False, enable_latency_logging=False).start([Model()])
