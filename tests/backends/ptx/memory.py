"""Memory that checks each access for alignment, bounds and races."""

import numpy as np


class Fault(Exception):
    """Something that a card would not forgive, or would get right only by luck."""


class _Host:
    """This process's address space from the first page on, as a numpy array."""

    start = 4096

    def __init__(self):
        self.__array_interface__ = {
            "data": (self.start, False),
            "shape": (2**47,),
            "typestr": "|u1",
            "version": 3,
        }


class Accesses:
    """Who has read and written which bytes, with nothing to order them."""

    def __init__(self, who):
        self._who, self._log = who, []

    def add(self, addresses, owners, is_write):
        self._log.append(np.stack(np.broadcast_arrays(addresses, owners, is_write)).reshape(3, -1))

    def settle(self):
        """Raise if one has read a byte that another has written. Then begin anew.

        Two writes are no race here, since Triton has several threads store the same value.
        """
        addresses, owners, writes = np.concatenate([np.zeros((3, 0), int), *self._log], axis=1)
        self._log.clear()
        contested = np.intersect1d(addresses[writes == 1], addresses[writes == 0])
        pairs = np.unique((addresses << 12 | owners)[np.isin(addresses, contested)])
        if len(pairs) > len(contested):
            raise Fault(f"a race between {self._who}")


class Memory:
    def __init__(self, content, start, ranges):
        self._content, self._start, self._ranges = content, start, np.array(ranges)

    @classmethod
    def of_host(cls, ranges):
        return cls(np.asarray(_Host()), _Host.start, ranges)

    @classmethod
    def shared(cls, size):
        return cls(np.full(size, 0xAB, np.uint8), 0, [(0, size)])

    def locate(self, addresses, size):
        """[thread, byte]: the addresses of the bytes that each thread accesses."""
        column, (starts, stops) = addresses[:, None], self._ranges.T
        if (addresses % size).any():
            raise Fault("a misaligned access")
        if not ((column >= starts) & (column + size <= stops)).any(axis=1).all():
            raise Fault("an access out of bounds")
        return column + np.arange(size)

    def __getitem__(self, located):
        return self._content[located - self._start]

    def __setitem__(self, located, values):
        self._content[located - self._start] = values
