import os


def pytest_configure(config):
    # The tests' kernels stay out of the user's own cache.
    os.environ.setdefault("MGPU_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "mgpu"))
