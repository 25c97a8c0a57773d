"""Results from papers, reproduced."""
