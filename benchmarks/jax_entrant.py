"""The MLP and the GPTs in JAX with Optax: jitted, donated, from the torch model's weights."""

import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared with the others

import jax
import jax.numpy as jnp
import optax
from torch import nn

from .workloads import BETAS, CLIP, EPS, GPT, LR, MLP, WEIGHT_DECAY, Batch, Block

Array = Any
Params = dict[str, Array]

ON_GPU = jax.default_backend() == "gpu"
NARROW = jnp.bfloat16 if ON_GPU else jnp.float32


def linear(p: Params, name: str, x: Array) -> Array:
    weight, bias = (p[f"{name}.{part}"].astype(NARROW) for part in ("weight", "bias"))
    return x.astype(NARROW) @ weight + bias


def layer_norm(p: Params, name: str, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]


def mlp_logits(model: MLP, p: Params, x: Array) -> Array:
    for index in range(len(model.hidden)):
        x = jax.nn.relu(linear(p, f"hidden.{index}", x))
    return linear(p, "head", x)


def gpt_logits(model: GPT, p: Params, tokens: Array) -> Array:
    x = p["tokens.weight"][tokens] + p["positions"]
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        at = f"blocks.{index}"
        parts = jnp.split(linear(p, f"{at}.qkv", layer_norm(p, f"{at}.norm1", x)), 3, axis=-1)
        attended = jax.nn.dot_product_attention(
            *(part.reshape(*tokens.shape, block.heads, -1) for part in parts),
            is_causal=True,
            implementation="cudnn" if ON_GPU else None,
        )
        x = x + linear(p, f"{at}.out", attended.reshape(x.shape))
        hidden = jax.nn.gelu(linear(p, f"{at}.up", layer_norm(p, f"{at}.norm2", x)), False)
        x = x + linear(p, f"{at}.down", hidden)
    return layer_norm(p, "norm", x).astype(NARROW) @ p["tokens.weight"].astype(NARROW).T


def jax_with_optax(model: nn.Module, windows: list[list[Batch]]) -> Callable[[int], Array]:
    if not isinstance(model, MLP | GPT):
        raise NotImplementedError("this model has no JAX twin")
    if windows[0][0][0].is_cuda != ON_GPU:
        raise NotImplementedError("JAX and torch are not on the same kind of device")
    matrices = {id(part.weight) for part in model.modules() if isinstance(part, nn.Linear)}
    params = {
        name: jnp.array((p.T if id(p) in matrices else p).detach().cpu().numpy())
        for name, p in model.named_parameters()
    }
    data = [[[jnp.array(x.cpu().numpy()) for x in batch] for batch in window] for window in windows]
    adamw = optax.adamw(LR, *BETAS, EPS, weight_decay=WEIGHT_DECAY)
    optimizer = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(CLIP), adamw), 100)

    def loss(p: Params, x: Array, y: Array) -> Array:
        logits = mlp_logits(model, p, x) if isinstance(model, MLP) else gpt_logits(model, p, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), y).mean()

    def step(p: Params, opt_state: Any, window: list[list[Array]]) -> tuple[Params, Any, Array]:
        parts = [jax.value_and_grad(loss)(p, *batch) for batch in window]
        value, grads = jax.tree.map(lambda *xs: sum(xs[1:], xs[0]) / len(xs), *parts)
        updates, opt_state = optimizer.update(grads, opt_state, p)
        return optax.apply_updates(p, updates), opt_state, value

    jitted, opt_state = jax.jit(step, donate_argnums=(0, 1)), optimizer.init(params)

    def train(index: int) -> Array:
        nonlocal params, opt_state
        params, opt_state, value = jitted(params, opt_state, data[index])
        return value

    return train
