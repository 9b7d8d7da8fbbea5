"""Exchanging state with other libraries."""
