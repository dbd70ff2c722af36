"""Have MXNet write the params files in tests/formats: `python -m tests.recorder.params_files`.

MXNet 1.9.1 no longer writes the two oldest forms, so those are made here and read back by it.
"""

from pathlib import Path

import mxnet as mx
import numpy as np

from tests.checkpoints import V1, params_chunks

FOLDER = Path(__file__).parents[1] / "formats"
MATRIX = np.float32([[0, 1, 0], [0, 0, 0], [2, 0, 3]])

dense = mx.nd.array(MATRIX)
types = ("float16", "float64", "uint8", "int8", "int32", "int64")
mx.nd.save(str(FOLDER / "types.params"), {f"aux:{name}": dense.astype(name) for name in types})
sparse = {kind: dense.tostype(kind) for kind in ("csr", "row_sparse")}
mx.nd.waitall()  # or MXNet saves a CSR array's size before it is known
mx.nd.save(str(FOLDER / "sparse.params"), sparse)
for name, magic in (("no-magic", None), ("version-1", V1)):
    (path := FOLDER / f"{name}.params").write_bytes(
        b"".join(params_chunks({"arg:w": MATRIX}, magic))
    )
    np.testing.assert_array_equal(mx.nd.load(str(path))["arg:w"].asnumpy(), MATRIX)
mx.npx.set_np()
mx.npx.save(str(FOLDER / "numpy-mode.params"), {"w": mx.np.array(MATRIX), "scalar": mx.np.array(5)})
