"""What a kernel body calls."""
