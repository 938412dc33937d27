"""What a vision-language model has beside its language model."""
