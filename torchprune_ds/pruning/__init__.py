"""The parametrizations, and how they get onto a model and off it."""
