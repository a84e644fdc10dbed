"""Activations of Hugging Face models. Only this package imports PyTorch, in a second process."""
