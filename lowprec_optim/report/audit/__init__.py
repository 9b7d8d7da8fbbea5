"""Measuring what each format would do to a run, on a sample of blocks.

`sampling` chooses a tensor's blocks, and a `Track` holds them in every format. A `Cohort` steps
many tracks, and `following` keeps them in time with the optimizer. For Muon and Adafactor,
`whole` follows a few whole tensors instead. The other files show the result.
"""

from .audit import Audit
from .following import reader_of

__all__ = ["Audit", "reader_of"]
