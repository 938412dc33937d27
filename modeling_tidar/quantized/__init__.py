"""Models that hold only quantized weights: made while loading, read from GGUF, and saved."""
