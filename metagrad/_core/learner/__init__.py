"""One differentiable optimizer step."""
