import workload
from mosec import Server, Worker


class Model(Worker):
    def __init__(self):
        super().__init__()
        self.predict = workload.load()

    def forward(self, data):
        return self.predict(data).tolist() if workload.BATCH > 1 else self.predict([data])[0].tolist()


if __name__ == "__main__":
    server = Server()
    server.append_worker(Model, max_batch_size=workload.BATCH, max_wait_time=workload.WAIT_MS)
    server.run()
