"""The CUDA back end: NVRTC, the driver, cuBLAS and graph capture."""
