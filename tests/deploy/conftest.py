import itertools

import pytest

from tests.deploy.chart import pod_spec
from tests.deploy.cluster import started_cluster
from tests.deploy.image import build
from tests.deploy.pods import Pod


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return build(tmp_path_factory.mktemp("image"))


@pytest.fixture
def pod(images, tmp_path):
    """Makes a replica of rendered objects, or with `spec`, another pod of theirs."""
    numbers = itertools.count()

    def make(objects, spec=None, **namespace):
        spec = spec or pod_spec(objects)
        image = images["cuda" if spec["containers"][0]["image"].endswith("-cuda") else "cpu"]
        return Pod(spec, objects, image, tmp_path / f"pod-{next(numbers)}", **namespace)

    return make
