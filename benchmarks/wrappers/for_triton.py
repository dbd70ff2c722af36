import triton_python_backend_utils as triton
from inference import run_together


class TritonPythonModel:
    def execute(self, requests):
        results = run_together([request.inputs()[0].as_numpy() for request in requests])
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in results]
