"""Seeing the moments: statistics, tables, plots and their history.

rich, pandas and matplotlib are imported only when something is shown.
"""
