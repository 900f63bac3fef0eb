"""What `Placement` and `Guard` both need to know of PyTorch and of engines."""
