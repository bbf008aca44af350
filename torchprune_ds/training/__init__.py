"""Objectives, ``fit`` and ``evaluate``."""
