"""`Guard`: the trainer makes the moves, and shardlock watches."""
