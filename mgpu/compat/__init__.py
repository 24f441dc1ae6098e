"""Mosaic GPU's module paths, so that its programs run on mgpu unchanged."""

import sys

from mgpu import tcgen05
from mgpu.compat.modules import build_package

_PACKAGE = "jax.experimental.mosaic.gpu"

gpu = build_package(_PACKAGE)


def install() -> None:
    """Makes `jax.experimental.mosaic.gpu` and its submodules resolve to mgpu, for every later import.

    Pallas builds on the real package, so call this only in a program that does not use Pallas on a GPU.
    """
    import jax.experimental.mosaic

    tcgen05.TMEMRef._debug_print = tcgen05.TMEMRef.debug_print  # type: ignore[attr-defined]
    for name in [name for name in sys.modules if name.startswith(_PACKAGE + ".")]:
        del sys.modules[name]
    sys.modules[_PACKAGE] = jax.experimental.mosaic.gpu = gpu  # type: ignore[attr-defined]
    sys.modules.update({module.__name__: module for module in gpu.SUBMODULES})


__all__ = ["gpu", "install"]
