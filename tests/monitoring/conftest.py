import numpy as np
import onnx
import pytest

import symserve
from tests.support import DIGITS, model, symserve_command

#: A layer's name is the file's to choose, and must stay text in a page and in a label.
AWKWARD = '<script>document.title="broken"</script>\\\n'


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The example, with a baseline from its training images."""
    path = tmp_path_factory.mktemp("monitoring") / "digits.onnx"
    onnx.save(symserve.convert(DIGITS, preprocessing={"resize": (8, 8), "scale": 16 / 255}), path)
    result = symserve_command("baseline", path, "--inputs", DIGITS / "samples.npz")
    assert (result.returncode, result.stderr) == (0, "")
    return path


@pytest.fixture(scope="session")
def held_out():
    return np.load(DIGITS / "held_out.npz")["data"].astype(np.float32)


@pytest.fixture
def logarithm():
    """Its middle layer, which has the awkward name, makes NaN of a negative input."""
    made = model("(float[N, 2] x) => (float[N, 2] y) { a = Add(x, x) b = Log(a) y = Neg(b) }")
    made.graph.node[1].output[0] = made.graph.node[2].input[0] = AWKWARD
    return made
