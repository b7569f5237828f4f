"""Lets one test run on NumPy, on the stand-in and on CuPy."""

import contextlib
import dataclasses

import numpy as np

from gpuclaim.pool import ThreadPool


@dataclasses.dataclass
class Rig:
    xp: object
    layouts: list
    pools: dict = dataclasses.field(default_factory=dict)

    def on(self, device):
        return contextlib.nullcontext() if self.xp is np else self.xp.cuda.Device(device)

    def pool(self, ids):
        if ids not in self.pools:
            with self.on(ids[0]):
                self.pools[ids] = ThreadPool(ids, xp=self.xp)
        return self.pools[ids]

    def widest_pool(self):
        return self.pool(max(self.layouts, key=len))

    def put(self, host, device, form="plain"):
        """Made on the caller's stream, which nobody has waited for."""
        if form == "host":
            return host.copy()
        with self.on(device):
            if form == "strided":
                return self.xp.asarray(np.stack([host, host], axis=-1))[..., 1]
            return self.xp.asarray(host.copy(order="F" if form == "fortran" else "C"))

    def fetch(self, array):
        if isinstance(array, np.ndarray | np.generic):
            return np.asarray(array)
        with array.device:
            return array.get()

    def check(self, array, expected, device=None, rtol=0):
        """`device` is None for the host."""
        if device is None or self.xp is np:
            assert isinstance(array, np.ndarray | np.generic)
        else:
            assert array.device.id == device
        got = self.fetch(array)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert np.allclose(got, expected, rtol, 0) if rtol else np.array_equal(got, expected)

    def check_each(self, pool, arrays, expected):
        for array, wanted, device in zip(arrays, expected, pool.workers, strict=True):
            self.check(array, wanted, device)

    def close(self):
        for pool in self.pools.values():
            pool.close()
