"""Terminal text, files and TensorBoard events. Does not import torch."""
