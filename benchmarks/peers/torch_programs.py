"""The PyTorch peers, each used as its own documentation shows."""

import resource
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers.torch_networks import Network, channels_first_axes, mean_loss, to_torch_layout
from benchmarks.peers.workloads import ADAM_EPS, Workload
from benchmarks.timing import Compiled, Facts

Data = dict[str, Tensor]


def _tasks(data: Data) -> zip:
    return zip(data["x"], data["y"], data["query_x"], data["query_y"], strict=True)


def _batch_loss(network: Callable[[Tensor], Tensor], data: Data, rows: Tensor) -> Tensor:
    return mean_loss(network(data["x"][rows]), data["y"][rows], data["weights"][rows])


def with_higher(workload: Workload, network: Network, data: Data) -> None:
    import higher

    if workload.kind == "run":
        adam = torch.optim.Adam(network.parameters(), workload.rate, eps=ADAM_EPS)
        with higher.innerloop_ctx(network, adam, copy_initial_weights=False) as (adapted, inner):
            for step, rows in enumerate(data["order"], start=1):
                # higher adds eps before the bias correction, and every other side after it.
                inner.param_groups[0]["eps"] = ADAM_EPS * (1 - 0.999**step) ** 0.5
                inner.step(_batch_loss(adapted, data, rows))
            mean_loss(adapted(data["query_x"]), data["query_y"]).backward()
        return
    sgd = torch.optim.SGD(network.parameters(), workload.rate)
    for x, y, query_x, query_y in _tasks(data):
        with higher.innerloop_ctx(network, sgd, copy_initial_weights=False) as (adapted, inner):
            for _ in range(workload.steps):
                inner.step(mean_loss(adapted(x), y))
            (mean_loss(adapted(query_x), query_y) / len(data["x"])).backward()


def with_torchopt(workload: Workload, network: Network, data: Data) -> None:
    import torchopt

    start = torchopt.extract_state_dict(network, by="reference")
    if workload.kind == "run":
        # `use_accelerated_op=True` is no faster on a CPU, and its gradient is off by 2%.
        inner = torchopt.MetaAdam(network, workload.rate, eps=ADAM_EPS)
        for rows in data["order"]:
            inner.step(_batch_loss(network, data, rows))
        mean_loss(network(data["query_x"]), data["query_y"]).backward()
        torchopt.recover_state_dict(network, start)
        return
    inner = torchopt.MetaSGD(network, workload.rate)
    for x, y, query_x, query_y in _tasks(data):
        for _ in range(workload.steps):
            inner.step(mean_loss(network(x), y))
        (mean_loss(network(query_x), query_y) / len(data["x"])).backward()
        torchopt.recover_state_dict(network, start)


def with_torch_func(workload: Workload, network: Network, data: Data) -> None:
    def loss(params: Data, x: Tensor, y: Tensor) -> Tensor:
        return mean_loss(torch.func.functional_call(network, params, (x,)), y)

    def task_loss(x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        params = dict(network.named_parameters())
        for _ in range(workload.steps):
            grads = torch.func.grad(loss)(params, x, y)
            params = {name: params[name] - workload.rate * grads[name] for name in params}
        return loss(params, query_x, query_y)

    tasks = (data[name] for name in ("x", "y", "query_x", "query_y"))
    torch.func.vmap(task_loss)(*tasks).mean().backward()


def with_double_backward(workload: Workload, network: Network, data: Data) -> None:
    """Adam by hand, for a machine that has PyTorch alone."""
    params = dict(network.named_parameters())
    means, squares = (dict.fromkeys(params, 0.0) for _ in range(2))

    def apply(x: Tensor) -> Tensor:
        return torch.func.functional_call(network, params, (x,))

    for step, rows in enumerate(data["order"], start=1):
        loss = _batch_loss(apply, data, rows)
        grads = torch.autograd.grad(loss, list(params.values()), create_graph=True)
        for name, grad in zip(list(params), grads, strict=True):
            means[name] = 0.9 * means[name] + 0.1 * grad
            squares[name] = 0.999 * squares[name] + 0.001 * grad**2
            # The tiny constant gives the root a slope at zero.
            scale = (squares[name] / (1 - 0.999**step) + 1e-30) ** 0.5 + ADAM_EPS
            params[name] = params[name] - workload.rate / (1 - 0.9**step) * means[name] / scale
    mean_loss(apply(data["query_x"]), data["query_y"]).backward()


PROGRAMS = {
    "higher": with_higher,
    "TorchOpt": with_torchopt,
    "torch.func": with_torch_func,
    "double backward": with_double_backward,
}


def build(side: str, workload: Workload) -> Compiled:
    """One meta-gradient by the peer named `side`, on a GPU if PyTorch has one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Every side multiplies in float32, and may search for its fastest kernels.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    network = Network(workload).to(device)
    data = {
        name: torch.tensor(value, dtype=torch.long if value.dtype.kind == "i" else None).to(device)
        for name, value in to_torch_layout(workload, workload.data).items()
    }
    leaves = dict(network.named_parameters())
    if workload.kind == "run":
        leaves["weights"] = data["weights"].requires_grad_()

    def run() -> None:
        for leaf in leaves.values():
            leaf.grad = None
        PROGRAMS[side](workload, network, data)
        if device == "cuda":
            torch.cuda.synchronize()

    if device == "cuda":
        run()  # that search takes memory of its own
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before = _peak_bytes(device)
    run()
    memory = _peak_bytes(device) - before
    gradient = {
        name: leaf.grad.cpu().numpy().transpose(np.argsort(axes or range(leaf.ndim)))
        for name, leaf in leaves.items()
        for axes in [channels_first_axes(workload, name)]
    }
    return Compiled(run, Facts(gradient, None, memory, device))


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
