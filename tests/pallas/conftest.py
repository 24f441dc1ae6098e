import pytest

import mgpu


@pytest.fixture(autouse=True, scope="module")
def _installed():
    with mgpu.pallas.install():
        yield
