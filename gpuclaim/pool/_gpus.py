"""CuPy's devices, streams and copies."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from gpuclaim.base.errors import DriverError, GpuClaimError
from gpuclaim.pool._devices import Array, Event, Stream

_PINNED_BYTES = 4 << 20
_PATTERN_BYTES = 64 << 10
_PEER_ACCESS_ALREADY_ENABLED, _TOO_MANY_PEERS = 704, 711


def import_cupy() -> Any:
    """Returns the cupy module, or raises an error that says what to install."""
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed"
        if error.name != "cupy":
            cause = f"cannot be imported ({' '.join(str(error).split())})"
        raise GpuClaimError(
            f"CuPy {cause}: install gpuclaim's extra cupy-cuda12x or cupy-cuda13x, whichever "
            "matches the CUDA version that `nvidia-smi` shows"
        ) from error
    return cupy


class Gpus:
    """The GPUs that CuPy sees, as `Devices`. Host transfers go through pinned buffers."""

    noun = "GPU device"

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self._cuda = xp.cuda
        self._idle_buffers: list[Array] = []
        self._links: dict[tuple[int, int], bool] = {}
        """Whether a direct copy arrives, by the devices that it goes from and to."""
        self.lossy_links: list[tuple[int, int]] = []
        self._proving = threading.Lock()
        try:
            self.count: int = xp.cuda.runtime.getDeviceCount()
        except xp.cuda.runtime.CUDARuntimeError as error:
            raise DriverError(f"CuPy sees no GPU: {error}") from error
        if not self.count:
            raise DriverError("CuPy sees no GPU")

    def current(self) -> int:
        return int(self._cuda.runtime.getDevice())

    def select(self, device: int) -> None:
        self._cuda.runtime.setDevice(device)

    def new_stream(self) -> Stream:
        return cast(Stream, self._cuda.Stream(non_blocking=True))

    def current_stream(self) -> Stream:
        return cast(Stream, self._cuda.get_current_stream())

    @contextlib.contextmanager
    def use(self, device: int, stream: Any = None) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._cuda.Device(device))
            if stream is not None:
                # Leaving a stream's block forgets a stream that was chosen with `use()`.
                undo.callback(self._cuda.get_current_stream().use)
                undo.enter_context(stream)
                undo.callback(self.select, device)  # The block must end on the stream's device.
            yield

    def locate(self, array: Array, expected: int) -> int | None:
        return int(array.device.id) if isinstance(array, self.xp.ndarray) else None

    def share_memory(self, one: int, other: int) -> bool:
        return one == other

    def copy_across(self, out: Array, source: Array) -> None:
        """Copies between two devices' arrays, which must be C-contiguous and of one dtype.

        Where a direct copy has not been seen to arrive, the data goes through the host.
        """
        link = int(source.device.id), int(out.device.id)
        with self._proving:
            if link not in self._links:
                self._links[link] = self._may_be_tried(*link) and self._delivers(*link)
        if self._links[link]:
            out.data.copy_from_device_async(source.data, source.nbytes)
            return
        flat = source.reshape(-1)

        def fetch(span: slice, buffer: Array) -> None:
            with self.use(link[0]):
                flat[span].get(out=buffer)

        self.current_stream().synchronize()  # Only this stream has waited for the source.
        self._send(out, fetch)

    def upload(self, out: Array, source: Array) -> None:
        """Copies a host array into `out`, which must be C-contiguous."""
        flat = np.ascontiguousarray(source).reshape(-1)
        self._send(out, lambda span, buffer: np.copyto(buffer, flat[span], "unsafe"))

    def download(self, out: Array, source: Array) -> None:
        """Copies a device's array into `out` on the host. Both must be C-contiguous.

        One pinned buffer is emptied while the other is on its way.
        """
        out, source = out.reshape(-1), source.reshape(-1)
        stream = self.current_stream()
        arriving: list[tuple[slice, Array, Event]] = []

        def take_oldest() -> None:
            span, buffer, arrived = arriving.pop(0)
            arrived.synchronize()
            out[span] = buffer

        with self._staging(source) as chunks:
            for span, buffer in chunks:
                source[span].get(out=buffer, blocking=False)
                arriving.append((span, buffer, stream.record()))
                if len(arriving) == 2:
                    take_oldest()
            while arriving:
                take_oldest()

    def release(self) -> None:
        self._idle_buffers.clear()

    def _may_be_tried(self, sender: int, receiver: int) -> bool:
        """Turns peer access on, as CuPy's copy will. Without NVSwitch, a GPU gets eight peers."""
        runtime = self._cuda.runtime
        try:
            if runtime.deviceCanAccessPeer(sender, receiver):
                with self.use(sender):
                    runtime.deviceEnablePeerAccess(receiver)
        except runtime.CUDARuntimeError as error:
            if error.status not in (_PEER_ACCESS_ALREADY_ENABLED, _TOO_MANY_PEERS):
                raise
            return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
        return True

    def _delivers(self, sender: int, receiver: int) -> bool:
        """Sends a pattern to the current device. Behind an IOMMU, it can vanish with no error."""
        pattern = np.random.default_rng().integers(256, size=_PATTERN_BYTES, dtype=np.uint8)
        with self.use(sender):
            sent = self.xp.empty(pattern.shape, pattern.dtype)
            self.upload(sent, pattern)
        landed, arrived = self.xp.empty(pattern.shape, pattern.dtype), np.empty_like(pattern)
        landed.data.copy_from_device_async(sent.data, sent.nbytes)
        self.download(arrived, landed)
        if np.array_equal(arrived, pattern):
            return True
        self.lossy_links.append((sender, receiver))
        logging.getLogger("gpuclaim").warning(
            "gpuclaim: direct copies from GPU %d to GPU %d are lost, so the pool goes through the "
            "host; an admin should check the node's IOMMU and ACS settings",
            sender,
            receiver,
        )
        return False

    def _send(self, out: Array, fill: Callable[[slice, Array], None]) -> None:
        """Uploads what `fill` puts into a pinned buffer, for each span of `out` in turn.

        One buffer is filled while the other is on its way.
        """
        out, stream = out.reshape(-1), self.current_stream()
        sent: list[Event] = []
        with self._staging(out) as chunks:
            for span, buffer in chunks:
                if len(sent) >= 2:
                    sent[-2].synchronize()
                fill(span, buffer)
                out[span].set(buffer)
                sent.append(stream.record())

    @contextlib.contextmanager
    def _staging(self, flat: Array) -> Iterator[list[tuple[slice, Array]]]:
        """Yields the spans of `flat`, each with a view of one of two alternating pinned buffers."""
        step = _PINNED_BYTES // flat.dtype.itemsize
        starts = range(0, flat.size, step)
        buffers = [self._borrow_buffer() for _ in starts[:2]]
        chunks = []
        for turn, start in enumerate(starts):
            size = min(step, flat.size - start)
            view = buffers[turn % 2][: size * flat.dtype.itemsize].view(flat.dtype)
            chunks.append((slice(start, start + size), view))
        try:
            yield chunks
        finally:
            self.current_stream().synchronize()
            self._idle_buffers.extend(buffers)

    def _borrow_buffer(self) -> Array:
        """Returns an idle pinned buffer, or allocates one."""
        try:
            return self._idle_buffers.pop()
        except IndexError:
            memory = self._cuda.alloc_pinned_memory(_PINNED_BYTES)
            return np.frombuffer(memory, np.uint8, _PINNED_BYTES)
