"""What every package shares: ids, timestamps, limits, errors, files and object stores."""
