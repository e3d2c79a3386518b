"""`og.check`: an op's kernels against the reference, and its gradients against finite differences."""
