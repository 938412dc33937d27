"""What the installed package adds to the model class that checkpoints carry."""
