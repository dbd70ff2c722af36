"""The detection kernels against onnxruntime's own."""

import numpy as np
import pytest

import symserve
from tests.ops.random_networks import needs_kernels
from tests.support import model

pytestmark = needs_kernels


def both(text, opset=21):
    sessions = [
        symserve.Session(model(text, opset), threads=2, accelerate=on) for on in (True, False)
    ]
    assert [claim.selector for claim in sessions[0].claims] == ["detection"]
    return lambda **inputs: [session.run(inputs)["y"] for session in sessions]


@pytest.mark.parametrize("overlap", [0, 0.25, 0.5, 1])
def test_suppression(overlap):
    run = both(f"""(float[N, B, 4] boxes, float[N, C, B] scores, int64[1] most) => (int64[?, 3] y)
        <float[1] overlap = {{{overlap}}}, float[1] least = {{0.2}}> {{
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }}""")
    rng = np.random.default_rng(0)
    for count in [0, 1, 2, 15, 16, 17, 33, 100, 700] * 4:
        images, classes = rng.integers(1, 4, 2)
        # On a coarse grid there are ties, flat and inverted boxes, and overlaps at the very limit.
        boxes = rng.integers(0, 9, (images, count, 4)) * rng.choice([1, 0.37])
        scores = rng.integers(0, 12, (images, classes, count)) / 10
        most = [rng.choice([-1, 0, 3, 50, 2**63 - 1])]
        np.testing.assert_array_equal(*run(boxes=boxes, scores=scores, most=most), strict=True)
    with pytest.raises(symserve.InputError, match="do not match"):
        run(boxes=np.ones((1, 3, 4)), scores=np.ones((1, 1, 2)), most=[1])


def roi_align(attributes, opset=21):
    return both(
        f"""(float[N, 20, H, W] x, float[R, 4] boxes, int64[R] owners) => (float[R, 20, 3, 2] y) {{
        y = RoiAlign<output_height = 3, output_width = 2, {attributes}>(x, boxes, owners)
    }}""",
        opset,
    )


@pytest.mark.parametrize(
    ("attributes", "opset"),
    [
        ("spatial_scale = 0.25", 21),
        ("sampling_ratio = 2", 21),
        ('coordinate_transformation_mode = "output_half_pixel", spatial_scale = 0.5', 21),
        ("sampling_ratio = 0", 13),
    ],
)
def test_roi_align(attributes, opset):
    run, rng = roi_align(attributes, opset), np.random.default_rng(0)
    for count, *sides in [(0, 5, 5), (1, 1, 1), (40, 9, 14), (900, 20, 7)]:
        corners = rng.integers(-12, 50, (count, 2)) / 2
        boxes = np.hstack([corners, corners + rng.integers(0, 40, (count, 2)) / 3])
        inputs = {"x": rng.random((2, 20, *sides)), "owners": rng.integers(0, 2, count)}
        np.testing.assert_allclose(*run(boxes=boxes, **inputs), atol=1e-5, strict=True)


@pytest.mark.parametrize(("owner", "side"), [(2, 1), (-1, 1), (0, 1e30), (0, np.inf)])
def test_an_absurd_box_is_refused(owner, side):
    with pytest.raises(symserve.InputError, match="belongs to no image, or is far larger"):
        roi_align("sampling_ratio = 0")(
            x=np.ones((2, 20, 4, 4)), boxes=[[0, 0, side, side]], owners=[owner]
        )
