"""Saved files, model cards, downloads, and the conversion of a stock model."""
