"""The results of `dien evaluate` and `dien report`, as text, JSON and HTML."""
