"""Other networks that guess: a copy of the model, a smaller one, and drafters that others have published."""
