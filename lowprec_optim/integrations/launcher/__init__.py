"""What `lowprec-optim run` does inside each process of a script."""

import sys
from collections.abc import Iterable
from functools import partial

from . import imports, peers, reporting, stand_ins
from .options import LaunchOptions


def install() -> None:
    """Carry out the launcher's options in this process."""
    for name in LaunchOptions.current().replace:
        if name in peers.LIBRARIES:
            imports.after(f"{name}.optim", partial(_replace_library, name))
        elif name == "torch":
            _put(stand_ins.OF_TORCH.values(), "torch.optim")
        else:
            _put([stand_ins.OF_TORCH[name]], "torch.optim")
    reporting.start()


def _replace_library(name: str) -> None:
    _put(peers.stand_ins_of(name), f"{name}.optim")


def _put(classes: Iterable[type[stand_ins.StandIn]], package: str) -> None:
    """Put stand-ins wherever a package and its modules have the stock classes."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(package)]
    for cls in classes:
        for module in modules:
            if vars(module).get(cls.__name__) is cls.stock:
                setattr(module, cls.__name__, cls)
