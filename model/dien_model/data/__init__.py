"""From tables to compact arrays, and from those to batches."""
