"""Running an element-wise rule over stored tensors: decode, rule, encode."""
