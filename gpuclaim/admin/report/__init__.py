"""gpuclaim report: which lines count, where they come from, and their sums."""
