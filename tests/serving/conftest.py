import shutil
import subprocess

import onnx
import pytest

from tests.support import DIGITS, SLOW, model, serving, tensor

ONNX_TYPES = {
    "BOOL": "bool",
    "BYTES": "string",
    "FP16": "float16",
    "FP32": "float",
    "FP64": "double",
    **{f"{u}INT{bits}": f"{u}int{bits}".lower() for u in ("", "U") for bits in (8, 16, 32, 64)},
}
MODELS = {
    **{
        name: f"({kind}[N, M] x) => ({kind}[N, M] y) {{ y = Identity(x) }}"
        for name, kind in ONNX_TYPES.items()
    },
    "pair": "(int32[N, 2] a, int32[N, 2] b) => (int32[N, 2] sum, int32[N, 2] gap) { sum = Add(a, b) gap = Sub(a, b) }",
    "scalar": "(float x) => (float y) { y = Neg(x) }",
    "lookup": "(int64[N] x) => (float[N] y) <float[2] table = {5, 6}> { y = Gather(table, x) }",
    "sixteen": "(int32[1, 16] x) => (int32[1, 16] y) { y = Neg(x) }",
    "repeat": "(int64[1] x) => (float[N] y) { y = ConstantOfShape<value = float[1] {0.25}>(x) }",
    "slow": SLOW,
    'odd "name\\ é': "(float[N] x) => (float[N] y) { y = Neg(x) }",
}


def saved(folder, *names):
    for name in names:
        onnx.save(model(MODELS[name]), folder / f"{name}.onnx")
    return [folder / f"{name}.onnx" for name in names]


def one(datatype, shape, data):
    return {"inputs": [tensor("x", datatype, shape, data)]}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    files = saved(tmp_path_factory.mktemp("models"), *MODELS)
    with serving(DIGITS / "digits-symbol.json", *files, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    arguments = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run(
        [program("openssl"), *command.split(), *arguments], check=True, capture_output=True
    )
    return path


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")
