"""Speed on a CPU, and nothing else. The core enters through `tuning` alone."""
