"""With `pytest -p mgpu.pallas.plugin`, a test suite's Pallas kernels run on mgpu, and a finding fails its test."""

import os
from typing import TYPE_CHECKING
from unittest import mock

from mgpu.pallas.hooks import install

if TYPE_CHECKING:
    import pytest


def pytest_configure(config: "pytest.Config") -> None:
    """Installs mgpu until the run ends. A MGPU_CHECK that is set stays as it is."""
    installation = install()
    installation.enter_context(mock.patch.dict(os.environ, MGPU_CHECK=os.environ.get("MGPU_CHECK", "strict")))
    config.add_cleanup(installation.close)
