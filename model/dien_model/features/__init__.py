"""The one encoder, shared by training, `score` and `serve`. It needs only numpy and pydantic."""
