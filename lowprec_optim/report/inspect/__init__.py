"""`lp.inspect`: the moments of an optimizer or a checkpoint, at one point in time."""
