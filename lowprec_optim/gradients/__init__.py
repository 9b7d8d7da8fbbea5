"""What stands in `param.grad` in place of a dense tensor, and the hooks that put it there."""
