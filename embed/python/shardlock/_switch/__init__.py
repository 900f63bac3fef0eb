"""`SHARDLOCK_GUARD`. It is imported as Python starts, so it imports PyTorch only on demand."""
