"""DIEN on a GPU, replayed from CUDA graphs."""
