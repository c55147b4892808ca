"""The fused serving kernels. Each is tested against `dien_model.network`."""
