"""The HTTP layer: authentication, routes and error responses."""
