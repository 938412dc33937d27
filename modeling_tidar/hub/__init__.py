"""What Transformers and the Hub see: `generate`, `generate_batch`, saved files and model cards."""
