"""The same tiny networks in Flax Linen, Flax NNX and Equinox, in float64.

Each builder returns the arguments of `split`.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import metagrad as mg

MOMENTUM = 0.75
IMAGES, TOKENS, VOCABULARY, WIDTH = (4, 3, 3, 1), (2, 3), 5, 2
F64 = {"param_dtype": jnp.float64}


def context(net, *, training, key=None, step=0):
    return mg.Context(jnp.int32(step), key, net.model_state, training)


def _initialised(module, x):
    variables = jax.jit(lambda x: module.init(jax.random.key(0), x, train=False))(x)
    return module, jax.tree.map(lambda leaf: leaf.astype(float), variables)


# A convolution, batch norm, dropout and a linear head.


class LinenImages(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(2, (2, 2), padding="VALID", use_bias=False, name="conv")(x)
        x = nn.BatchNorm(not train, momentum=MOMENTUM, name="norm")(x)
        x = nn.Dropout(self.rate, deterministic=not train)(jnp.tanh(x))
        return nn.Dense(1, name="head")(x.reshape(len(x), -1))


class NnxImages(nnx.Module):
    def __init__(self, rate, rngs):
        self.conv = nnx.Conv(1, 2, (2, 2), padding="VALID", use_bias=False, rngs=rngs, **F64)
        self.norm = nnx.BatchNorm(2, momentum=MOMENTUM, rngs=rngs, **F64)
        self.norm.mean, self.norm.var = nnx.BatchStat(jnp.zeros(2)), nnx.BatchStat(jnp.ones(2))
        self.drop = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs, **F64)

    def __call__(self, x):
        x = self.drop(jnp.tanh(self.norm(self.conv(x))))
        return self.head(x.reshape(len(x), -1))


class EquinoxImages(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, rate):
        self.conv = eqx.nn.Conv2d(1, 2, 2, use_bias=False, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(2, "examples", momentum=MOMENTUM, mode="batch")
        self.drop = eqx.nn.Dropout(rate)
        self.head = eqx.nn.Linear(8, 1, key=jax.random.key(1))

    def __call__(self, x, state, key=None):
        x, state = self.norm(self.conv(x.transpose(2, 0, 1)), state)
        return self.head(self.drop(jnp.tanh(x), key=key).ravel()), state


IMAGE_MODELS = {
    "linen": lambda rate: _initialised(LinenImages(rate), jnp.zeros(IMAGES)),
    "nnx": lambda rate: (NnxImages(rate, nnx.Rngs(0)),),
    "equinox": eqx.nn.make_with_state(EquinoxImages),
}


# An embedding tied to the output, an LSTM, a GRU, attention with dropout, and weight norm.


class LinenTokens(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        embed = nn.Embed(VOCABULARY, WIDTH, name="embed", **F64)
        x = nn.RNN(nn.OptimizedLSTMCell(WIDTH, **F64))(embed(tokens))
        x = nn.RNN(nn.GRUCell(WIDTH, **F64))(x)
        attention = nn.MultiHeadAttention(1, dropout_rate=0.2, use_bias=False)
        x = x + attention(x, deterministic=not train)
        return embed.attend(nn.WeightNorm(nn.Dense(WIDTH), **F64)(x))


def _float64_attention(query, key, value, **options):
    # Without dropout NNX takes its softmax in float32, too coarse for finite differences.
    kept = {name: options[name] for name in ("dropout_rng", "dropout_rate", "deterministic")}
    return nn.dot_product_attention(query, key, value, **kept)


class NnxTokens(nnx.Module):
    def __init__(self, rngs):
        made = {"rngs": rngs, **F64}
        self.embed = nnx.Embed(VOCABULARY, WIDTH, **made)
        self.lstm = nnx.RNN(nnx.OptimizedLSTMCell(WIDTH, WIDTH, **made))
        self.gru = nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, **made))
        self.attention = nnx.MultiHeadAttention(
            1,
            WIDTH,
            dropout_rate=0.2,
            use_bias=False,
            decode=False,
            attention_fn=_float64_attention,
            **made,
        )
        self.normed = nnx.WeightNorm(nnx.Linear(WIDTH, WIDTH, **made), **made)
        self.output = self.embed.embedding

    def __call__(self, tokens):
        x = self.gru(self.lstm(self.embed(tokens)))
        return self.normed(x + self.attention(x)) @ self.output[...].T


class EquinoxTokens(eqx.Module):
    ends: eqx.nn.Shared
    lstm: eqx.nn.LSTMCell
    gru: eqx.nn.GRUCell
    attention: eqx.nn.MultiheadAttention
    normed: eqx.nn.WeightNorm

    def __init__(self):
        keys = iter(jax.random.split(jax.random.key(0), 6))
        embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=next(keys))
        output = eqx.nn.Linear(WIDTH, VOCABULARY, use_bias=False, key=next(keys))
        self.ends = eqx.nn.Shared((embed, output), lambda e: e[1].weight, lambda e: e[0].weight)
        self.lstm = eqx.nn.LSTMCell(WIDTH, WIDTH, key=next(keys))
        self.gru = eqx.nn.GRUCell(WIDTH, WIDTH, key=next(keys))
        self.attention = eqx.nn.MultiheadAttention(1, WIDTH, dropout_p=0.2, key=next(keys))
        self.normed = eqx.nn.WeightNorm(eqx.nn.Linear(WIDTH, WIDTH, key=next(keys)))

    def __call__(self, tokens, *, key):
        def advance(carry, x):
            lstm = self.lstm(x, carry[0])
            gru = self.gru(lstm[0], carry[1])
            return (lstm, gru), gru

        embed, output = self.ends()
        zero = jnp.zeros(WIDTH)
        _, x = jax.lax.scan(advance, ((zero, zero), zero), jax.vmap(embed)(tokens))
        return jax.vmap(output)(jax.vmap(self.normed)(x + self.attention(x, x, x, key=key)))


TOKEN_MODELS = {
    "linen": lambda: _initialised(LinenTokens(), jnp.zeros(TOKENS, int)),
    "nnx": lambda: (NnxTokens(nnx.Rngs(0)),),
    "equinox": lambda: (EquinoxTokens(),),
}


# Two dropout layers side by side, whose outputs show their masks.


class LinenMasks(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = x * self.param("gain", nn.initializers.ones, ())
        return jnp.stack([nn.Dropout(0.5)(x, not train) for _ in range(2)], -1)


class NnxMasks(nnx.Module):
    def __init__(self, rngs):
        self.gain = nnx.Param(jnp.ones(()))
        self.drops = nnx.List([nnx.Dropout(0.5, rngs=rngs) for _ in range(2)])

    def __call__(self, x):
        return jnp.stack([drop(x * self.gain[...]) for drop in self.drops], -1)


class EquinoxMasks(eqx.Module):
    gain: jax.Array
    drop: eqx.nn.Dropout

    def __call__(self, x, *, key):
        keys = [None] * 2 if key is None else jax.random.split(key)
        return jnp.stack([self.drop(x * self.gain, key=key) for key in keys], -1)


MASK_MODELS = {
    "linen": lambda: _initialised(LinenMasks(), jnp.zeros((2, 32))),
    "nnx": lambda: (NnxMasks(nnx.Rngs(0)),),
    "equinox": lambda: (EquinoxMasks(jnp.ones(()), eqx.nn.Dropout(0.5)),),
}
