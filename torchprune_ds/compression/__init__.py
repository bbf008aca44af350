"""Pruning a trained model. docs/compression.md gives the method and its reasons."""
