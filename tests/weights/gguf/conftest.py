import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """For the files that are made from the metadata."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
