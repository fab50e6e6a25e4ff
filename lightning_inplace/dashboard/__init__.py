"""TensorBoard's In-place tab. Does not import torch."""
