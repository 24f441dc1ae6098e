import pytest


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """The library's kernels must be free of the checker's warnings too."""
    monkeypatch.setenv("MGPU_CHECK", "strict")
