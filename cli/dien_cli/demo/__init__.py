"""`dien demo`."""
