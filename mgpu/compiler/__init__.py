"""From a traced kernel to LLVM IR, PTX and a cubin."""
