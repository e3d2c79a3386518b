"""opgen: forward math in, tuned CUDA forward and backward out."""
