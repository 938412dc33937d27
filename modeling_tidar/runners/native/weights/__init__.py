"""Quantized weights: how they are made, held, cached, saved and read."""
