import os

# onnxruntime reports usage to its makers unless this is set first. The peers inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
