"""One function mapped over tasks."""
