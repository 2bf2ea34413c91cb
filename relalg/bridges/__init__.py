"""Makes a simulation a differentiable function of tensors, for PyTorch and for JAX."""

from relalg.bridges.for_jax import jax_function
from relalg.bridges.for_torch import torch_function

__all__ = ["jax_function", "torch_function"]
