"""vLLM as a sampler: inside the ranks, or as servers that are running already."""
