"""Mosaic GPU's module paths, so that its programs run on mgpu unchanged."""

import sys

from mgpu.compat import methods  # noqa: F401
from mgpu.compat.modules import build_package

_PACKAGE = "jax.experimental.mosaic.gpu"

gpu = build_package(_PACKAGE)


def install() -> None:
    """Makes `jax.experimental.mosaic.gpu` and its submodules resolve to mgpu, for every later import.

    Pallas builds on the real package, so call this only in a program that does not use Pallas on a GPU.
    """
    import jax.experimental.mosaic

    for name in [name for name in sys.modules if name.startswith(_PACKAGE + ".")]:
        del sys.modules[name]
    sys.modules[_PACKAGE] = jax.experimental.mosaic.gpu = gpu  # type: ignore[attr-defined]
    sys.modules.update({module.__name__: module for module in gpu.SUBMODULES})


__all__ = ["gpu", "install"]
