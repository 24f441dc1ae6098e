import os


def pytest_configure(config):
    """Keeps the tests' kernels out of the user's own cache."""
    os.environ.setdefault("MGPU_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "mgpu"))
