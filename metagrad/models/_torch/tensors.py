"""Move arrays and their types between PyTorch and JAX."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The dtype that JAX uses for it, which has 32 bits unless 64 are enabled."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def torch_dtype(dtype: Any) -> torch.dtype:
    """The same dtype, but for JAX's usual integers: PyTorch indexes by 64 bits."""
    return torch.int64 if dtype == jnp.int32 else getattr(torch, jnp.dtype(dtype).name)


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """A copy."""
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return jnp.array(wide.numpy(force=True), jax_dtype(tensor.dtype))


def shared(tensor: torch.Tensor) -> jax.Array:
    """Without a copy where that can be, so the tensor must stay as it is."""
    return jax.device_put(tensor.numpy(force=True), may_alias=True)


def to_torch(array: Any, dtype: torch.dtype) -> torch.Tensor:
    """A copy."""
    wide = np.float32 if array.dtype == jnp.bfloat16 else None
    return torch.from_numpy(np.array(array, wide)).to(dtype)


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer, under the first of its names."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def copy_with(
    module: torch.nn.Module, make: Callable[[str, torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """A deep copy with `make(name, tensor)` for each parameter and buffer. Ties are kept."""
    made = {}
    for name, old in named_tensors(module).items():
        new, is_parameter = make(name, old), isinstance(old, torch.nn.Parameter)
        made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
    for layer in module.modules():  # a result that a layer keeps cannot be copied as it is
        kept = (x for x in vars(layer).values() if torch.is_tensor(x) and not x.is_leaf)
        made |= {id(x): x.detach().clone() for x in kept if id(x) not in made}
    return copy.deepcopy(module, made)
