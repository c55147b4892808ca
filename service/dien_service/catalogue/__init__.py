"""A worker's caches of item codes and live counts."""
