"""`mgpu inspect`: a kernel's resources and its code at each stage."""
