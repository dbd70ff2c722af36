import pytest

import symserve.converter.lowering  # noqa: F401 (or a test's clean-up would take them away)
from symserve.converter.registry import LOWERINGS
from symserve.ops import driver, plugins
from symserve.ops.custom import decompositions, self_check  # noqa: F401 (likewise)
from symserve.ops.custom.definition import OPERATORS
from symserve.ops.selector import CLAIMANTS


@pytest.fixture(autouse=True)
def own_registrations():
    tables = LOWERINGS, OPERATORS, CLAIMANTS, plugins.LIBRARIES, plugins._loaded
    before = [table.copy() for table in tables]
    yield
    for table, saved in zip(tables, before, strict=True):
        table.clear()
        table.update(saved)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := driver.gpu_obstacle()):
        pytest.skip(obstacle)
