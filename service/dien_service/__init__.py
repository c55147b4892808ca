"""The HTTP service. `ranker` has the path of a ranking request."""
