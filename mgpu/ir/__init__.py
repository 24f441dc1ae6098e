"""jaxlib's MLIR bindings across versions, with types, source locations, targets and errors."""
