"""Attribution by bergson's `magic.Trainer`, with every state stored."""

import functools
import tempfile
import time
from typing import Any

import numpy as np
import torch
import torchopt
from bergson.magic import BackwardState, DataStream, Trainer
from bergson.utils import weighted_causal_lm_ce
from datasets import Dataset


def scores(
    model: Any,
    rows: np.ndarray,
    queries: np.ndarray,
    batch: int,
    rate: float,
    adam: dict[str, float],
) -> tuple[np.ndarray, list[float]]:
    """The scores, and the seconds from the start until training and then each query had ended."""
    model.loss_function = functools.partial(weighted_causal_lm_ce, reduction="mean")
    betas = adam["b1"], adam["b2"]
    optimizer = torchopt.adam(rate, betas, adam["eps"], eps_root=adam["eps_root"])
    trainer, state = Trainer.initialize(model.eval(), optimizer)
    stream = DataStream(Dataset.from_dict({"input_ids": rows.tolist()}), batch)
    found, began = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        options = {"inplace": True, "save_mode": "all"}
        state = trainer.train(state, stream, save_dir=folder, **options)
        trained = {name: x.detach().clone().requires_grad_() for name, x in state.params.items()}
        stream.requires_grad, times = True, [time.perf_counter() - began]
        for query in map(torch.tensor, queries):
            inputs = {"input_ids": query, "labels": query}
            loss = torch.func.functional_call(model, trained, kwargs=inputs).loss
            grads = dict(zip(trained, torch.autograd.grad(loss, [*trained.values()]), strict=True))
            moments = torchopt.pytree.tree_leaves(state.opt_state)
            zeros = [torch.zeros_like(x) for x in moments if x.is_floating_point()]
            start = BackwardState(grads, zeros, torch.zeros_like(stream.weights))
            end = trainer.backward(folder, stream, start, state, cleanup=False, **options)
            found.append(end.weight_grads.numpy(force=True))
            times.append(time.perf_counter() - began)
    return np.stack(found), times
