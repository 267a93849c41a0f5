"""Splitting a row or a model over ranks: by tokens (context), within its layers (tensor), and by layers (pipeline)."""
