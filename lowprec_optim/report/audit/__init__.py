"""Measuring what each format would do to a run, on a sample of blocks.

`sampling` chooses the blocks, `shadows` steps them in every format, `following` keeps both in time
with the optimizer, and `verdict` and `plot` show the result.
"""

from .audit import Audit

__all__ = ["Audit"]
