"""The parametrizations, their starts, and the straight-through function."""
