"""The public optimizer classes, and their base."""
