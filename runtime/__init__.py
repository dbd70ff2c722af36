"""Load and run ONNX models, alone or in batches. Nothing here knows of HTTP."""
