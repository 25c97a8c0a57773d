"""What metagrad's own options cost."""
