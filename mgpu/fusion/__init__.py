"""Moving plain JAX into the kernels beside it.

`fuse` flattens a jaxpr into a graph. Around each fusible kernel it pulls earlier work into prologues and pushes the
result through later work into an epilogue. Both end as terms over windows of arrays, which a body evaluates by tiles.
"""
