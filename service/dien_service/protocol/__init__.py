"""Request and response schemas, validation and errors."""
