"""The optimizer classes, and the functions that take one."""
