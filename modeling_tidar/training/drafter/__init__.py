"""`tidar train-drafter`: from a model and a number of minutes to a trained drafter."""
