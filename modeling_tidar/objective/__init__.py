"""Training: where blocks hang, the forward over them, and the two losses."""
