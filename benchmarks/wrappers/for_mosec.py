import warnings

from inference import BATCH, answer, decode, encode, run
from mosec import Server, Worker

warnings.filterwarnings("ignore", "IPC data")


class Inference(Worker):
    def deserialize(self, data):
        return decode(data)

    def forward(self, data):
        return answer(data) if BATCH > 1 else (run(data[0]), data[1])

    def serialize(self, data):
        return encode(*data)


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, max_batch_size=BATCH, max_wait_time=int(BATCH > 1))
    server.run()
