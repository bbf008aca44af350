"""The optimizer and schedule of ``make_optimizer``. docs/training.md gives the reasons."""
