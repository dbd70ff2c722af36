"""What is learnt about free axes from the demands of a graph."""

import pytest

from symserve.converter.axes import Axes, NeedsShapeError, Origin
from symserve.converter.sizes import Size, maximum


@pytest.fixture
def axes():
    return Axes()


def test_a_weight_determines_a_guessed_axis(axes):
    batch, channels = axes.declare("N", Origin.NAMED), axes.declare("C", Origin.GUESSED)
    axes.equate(batch * channels * 4, batch * 12)
    assert axes.solved == {"C": 3}
    assert axes.declare("C", Origin.GUESSED) == 3


@pytest.mark.parametrize("size", [13, 0, -4])
def test_a_demand_that_no_size_meets_is_refused(axes, size):
    with pytest.raises(NeedsShapeError, match="the features must be equal"):
        axes.equate(axes.declare("C", Origin.GUESSED) * 4, size, "the features")


def test_a_named_axis_is_never_fixed_behind_the_users_back(axes):
    batch = axes.declare("N", Origin.NAMED)
    with pytest.raises(NeedsShapeError, match="fixes the free axis N at 8"):
        axes.equate(batch, 8)
    with pytest.raises(NeedsShapeError, match="the kernel needs a fixed size"):
        axes.fixed(batch, "the kernel")


def test_a_freed_axis_can_only_return_to_one(axes):
    batch = axes.declare("N", Origin.FREED)
    with pytest.raises(NeedsShapeError, match="needs 8 on a leading axis"):
        axes.equate(batch, 8)
    assert axes.fixed(batch * 5) == 5
    assert axes.solved == {"N": 1}


@pytest.mark.parametrize("weaker", list(Origin)[:-1])
@pytest.mark.parametrize("order", [1, -1])
def test_the_weaker_of_two_equal_axes_gives_way(axes, weaker, order):
    pair = [axes.declare("A", weaker), axes.declare("B", Origin(weaker + 1))]
    axes.equate(*pair[::order])
    assert axes.solved == {"A": pair[1]}


@pytest.mark.parametrize("origin", [Origin.DEFERRED, Origin.GUESSED, Origin.OPEN])
def test_an_axis_may_follow_from_others(axes, origin):
    rows = axes.declare("rows", origin)
    wanted = axes.declare("N", Origin.NAMED) * axes.declare("T", Origin.NAMED)
    axes.equate(rows, wanted)
    assert axes.resolve(rows) == wanted
    assert not axes.is_deferred("rows")


def test_a_size_that_depends_on_values_settles_no_deferred_axis(axes):
    axes.equate(axes.declare("rows", Origin.DEFERRED), Size.named("detections"))
    assert axes.is_deferred("rows")


def test_an_example_meets_demands_that_determine_nothing(axes):
    axes.declare("N", Origin.NAMED)
    height, width = axes.declare("H", Origin.GUESSED), axes.declare("W", Origin.GUESSED)
    axes.equate((height // 8) * (width // 8), 16)
    assert not axes.solved
    assert axes.example(["N"], {}) == {"N": 1, "H": 32, "W": 32}
    assert axes.example(["N"], {"H": 16, "W": 64}) == {"N": 1, "H": 16, "W": 64}
    axes.equate(height // 8, 1000)
    assert axes.example(["N"], {}) is None


def test_an_example_leaves_no_derived_axis_empty(axes):
    length = axes.declare("T", Origin.NAMED)
    axes.equate(axes.declare("rest", Origin.GUESSED), length - 240)
    assert axes.example([], {})["T"] > 240


def test_division_is_demanded_only_where_it_is_in_doubt(axes):
    length = axes.declare("T", Origin.NAMED)
    assert (axes.divide(6 * length, 3), axes.assumed) == (2 * length, set())
    assert axes.divide(length, 3) == length // 3
    assert axes.example([], {})["T"] % 3 == 0
    with pytest.raises(NeedsShapeError):
        axes.divide(7, 3)


@pytest.mark.parametrize("origin", [Origin.OPEN, Origin.NAMED])
def test_broadcasting_demands_nothing_of_axes_that_the_user_left_free(axes, origin):
    height, width = axes.declare("H", origin), axes.declare("W", origin)
    assert axes.broadcast(height, 1) == axes.broadcast(1, height) == height
    assert axes.broadcast(height, 5) == 5
    assert axes.broadcast(height, width) == maximum(height, width)
    assert not axes.solved
    with pytest.raises(NeedsShapeError, match="sizes 2 and 3 do not broadcast"):
        axes.broadcast(2, 3)


def test_a_freed_axis_that_relies_on_broadcasting_is_pinned(axes):
    assert axes.broadcast(axes.declare("N", Origin.FREED), 5) == 5
    assert axes.solved == {"N": 1}


def test_only_the_axes_of_inputs_are_never_empty(axes):
    length = axes.declare("T", Origin.NAMED)
    assert axes.at_least(2 * length, 2)
    assert not axes.at_least(length, 2)
    assert not axes.at_least(Size.named("detections"), 1)
