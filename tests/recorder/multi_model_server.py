"""Record the real Multi Model Server's replies: `python -m tests.recorder.multi_model_server`."""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks import multi_model_server
from tests.checkpoints import Sketch
from tests.photos import photo, saved

RECORDING = Path(__file__).parents[1] / "formats/multi-model-server.zip"


def images():
    small = photo(61, 45, 5)
    translucent = small.copy()
    translucent.putalpha(photo(61, 45, 6).convert("L"))
    return {
        "wide.jpg": saved(photo(320, 200), "JPEG"),
        "tall.jpg": saved(photo(99, 171, 1), "JPEG", progressive=True, subsampling=0),
        "tiny.png": saved(photo(9, 7, 2)),
        "exact.png": saved(photo(32, 24, 3)),
        "turned.jpg": saved(photo(90, 50, 4), "JPEG", orientation=6),
        "grey.jpg": saved(small.convert("L"), "JPEG"),
        "cmyk.jpg": saved(small.convert("CMYK"), "JPEG"),
        "palette.png": saved(small.quantize(16), transparency=3),
        "alpha.png": saved(translucent),
        "deep.png": saved(np.asarray(small.convert("L")).astype(np.uint16) * 256 + 100),
    }


def save_model(folder):
    s = Sketch()
    centred = s.add("_mul_scalar", s.add("_minus_scalar", s.variable(), scalar=128), scalar=0.05)
    features = s.add("Activation", s.convolution(centred, 3, 4, stride=2), act_type="relu")
    s.add("softmax", s.dense(features, 4 * 12 * 16, 12))
    graph = json.loads((symbol := s.save(folder)).read_text())
    variables = [index for index, node in enumerate(s.nodes) if node["op"] == "null"]
    symbol.write_text(json.dumps(graph | {"arg_nodes": variables}))  # which MXNet insists on


def main():
    python, files = multi_model_server.install(), images()
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        labels = [f"n{index:02} class, number {index}" for index in range(12)]
        archive = multi_model_server.write_archive(python, Path(folder), [0, 3, 24, 32], labels)
        with multi_model_server.running(python, archive) as url:
            replies = {name: multi_model_server.predict(url, data) for name, data in files.items()}
        with zipfile.ZipFile(archive) as source:  # all but the server's own code
            files |= {n: source.read(n) for n in source.namelist() if not n.endswith(".py")}
    with zipfile.ZipFile(RECORDING, "w", zipfile.ZIP_DEFLATED) as recording:
        for name, data in (files | {"replies.json": json.dumps(replies, indent=1)}).items():
            recording.writestr(name, data)


if __name__ == "__main__":
    main()
