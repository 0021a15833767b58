"""What `all_reduce` and `shard` are made of."""
