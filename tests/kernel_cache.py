"""One disk cache of CPU kernels for every checkout. numba's own goes by the source's path."""

import os
from pathlib import Path

from numba.core.caching import InTreeCacheLocator


class Shared(InTreeCacheLocator):
    """Safe to share, since a kernel's name holds a hash of its instructions."""

    def get_cache_path(self):
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return os.path.join(cache, "lowprec_optim", "kernels")
