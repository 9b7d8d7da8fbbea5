"""Measuring what each format would do to a run."""


class Audit:
    pass
