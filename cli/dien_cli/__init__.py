"""The `dien` command and the demo."""
