"""Optimizer state outside a step.

Each source is read into a `contents.Checkpoint`, and each destination is written from one.
"""
