"""A Hugging Face model and rows of text, as a training."""
