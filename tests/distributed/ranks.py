"""Running a test on every rank of a real process group, which is started once and reused."""

import datetime
import functools
import importlib
import os
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from ..helpers import PROCESSES

TIMEOUT = 180
"""Seconds after which a test counts as hung."""
GRACE = 3
"""Seconds that the other ranks get once one has failed."""


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            # A collective that one rank skipped would be paired with this one, and fail here.
            names = [None] * size
            dist.all_gather_object(names, name)
            assert names == [name] * size
            pipe.send(None)
        except BaseException:  # pytest's failures are not Exceptions.
            pipe.send(traceback.format_exc())


class World:
    """One process group at a time."""

    current = None

    def __init__(self, size):
        self.size, self.folder = size, tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            near, far = PROCESSES.Pipe()
            store = os.path.join(self.folder.name, "store")
            process = PROCESSES.Process(target=_serve, args=(rank, size, store, far), daemon=True)
            process.start()
            far.close()
            self.pipes.append(near)
            self.processes.append(process)

    @classmethod
    def of(cls, size):
        if cls.current is None or cls.current.size != size:
            cls.stop()
            cls.current = cls(size)
        return cls.current

    @classmethod
    def stop(cls):
        if world := cls.current:
            cls.current = None
            for process in world.processes:
                process.kill()
                process.join()
            world.folder.cleanup()

    def run(self, *call):
        """What went wrong, by rank."""
        for pipe in self.pipes:
            pipe.send(call)
        waiting, problems = list(self.pipes), {}
        deadline = time.monotonic() + TIMEOUT
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    problem = pipe.recv()
                except (EOFError, OSError):
                    problem = "The process died."
                if problem:
                    problems[self.pipes.index(pipe)] = problem
                    deadline = min(deadline, time.monotonic() + GRACE)
        return problems | {self.pipes.index(pipe): "Still waiting." for pipe in waiting}


def on_ranks(size):
    """Run a test on `size` ranks. Its fixtures and parameters are sent to each."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            if problems := World.of(size).run(test.__module__, test.__name__, arguments):
                World.stop()
                report = "\n".join(f"Rank {rank}: {text}" for rank, text in problems.items())
                pytest.fail(report, pytrace=False)

        return run

    return decorate
