import onnx
import pytest

from tests.support import DIGITS, SLOW, model, serving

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
    "slow": SLOW,
    'odd "name\\ é': "(float[N] x) => (float[N] y) { y = Neg(x) }",
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, text in MODELS.items():
        onnx.save(model(text), folder / f"{name}.onnx")
    with serving(DIGITS / "digits-symbol.json", *folder.iterdir(), "--threads", 1) as running:
        yield running
