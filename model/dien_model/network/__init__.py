"""The PyTorch networks. `dien_core.arrays` explains the shape suffixes."""
