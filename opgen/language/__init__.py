"""What a spec sees: annotations, traced tensors and the vocabulary. Tracing turns a spec into a graph."""
