"""The optimizers and schedule that ``fit`` uses by default. docs/training.md gives reasons."""
