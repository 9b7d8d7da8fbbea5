"""Launching jobs that are made anew at each step, because they have temporaries."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..backends.program import WEIGHT, Job, Launch
from ..tensors import memory
from ..transaction import Transaction, Work, Write
from .member import Order, Route


class Started(NamedTuple):
    """Some launches. Between the two parts of their work, ranks may agree on the peaks."""

    work: Work
    launches: Sequence[Launch] = ()
    after: Work = ()

    def rest(self) -> Work:
        """The second part, as actions."""
        return [*(launch.finish for launch in self.launches), *self.after]


def start(orders: Iterable[Order], send: Callable[..., Tensor]) -> Started:
    """Tensors that a backend cannot take as they are get copied, and a weight is copied back."""
    routes, after = dict[Route, list[Job]](), list[Write]()
    for order in orders:
        route, job = order
        weight, copies = job.tensors[WEIGHT], dict[str, Tensor]()
        for key in order.misfits():
            dtype, layout = job.tensors[key].dtype, route.program.layout
            dense = memory.empty_like(weight, dtype, layout.memory_format)
            copies[key] = dense.copy_(job.tensors[key])
        after += [Write(weight.copy_, copies[WEIGHT])] if WEIGHT in copies else []
        routes.setdefault(route, []).append(job._replace(tensors={**job.tensors, **copies}))
    launches = [
        route.backend.launch(route.batch(batch, send))
        for route, jobs in routes.items()
        for batch in ([jobs] if route.backend.fused else ([job] for job in jobs))
    ]
    work = [item for launch in launches for item in launch.start()]
    # A kernel has only addresses, so the last write is there to keep its tensors alive.
    return Started([*work, Write(id, routes)], launches, after)


def run_now(work: Work) -> None:
    """Carry out work that writes only to temporaries."""
    Transaction([], partial(list, work)).finish()
