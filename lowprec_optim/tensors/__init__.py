"""What the library needs to know of sharded, large and XLA tensors."""
