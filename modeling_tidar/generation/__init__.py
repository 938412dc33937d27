"""`generate` and `generate_batch`: their options, their outputs, and the choice of a runner."""
