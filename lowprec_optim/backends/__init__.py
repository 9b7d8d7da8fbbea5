"""Running an element-wise rule over stored tensors: decode, rule, encode."""

import os

IMPORTED_BY = os.getpid()
"""The process that imported the library. Any other is a fork of it."""
