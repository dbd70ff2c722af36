import pytest


@pytest.fixture
def root(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/conversions"
