"""`Placement`: shardlock makes the moves."""
