"""Other networks that guess: a copy of the model, a smaller model, and drafters that others have published."""
