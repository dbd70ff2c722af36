"""The ground that both the converter and the runtime stand on: onnxruntime and its providers."""
