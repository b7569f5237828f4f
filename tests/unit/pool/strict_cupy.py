"""A stand-in for the part of CuPy that gpuclaim uses, where no kernel can reach another device."""

import functools
import types

import numpy as np

from tests.unit.pool.streams import Block, CUDARuntimeError, Machine, Stream

KERNELS = "arange argmax concatenate maximum min ones_like sum zeros".split()


class Device:
    def __init__(self, machine, id):
        self.machine, self.id = machine, id

    def __enter__(self):
        self.previous = self.machine.thread.device
        self.machine.set_device(self.id)
        return self

    def __exit__(self, *_):
        self.machine.set_device(self.previous)


class Pinned(bytearray):
    pass


def is_pinned(host):
    while isinstance(host, np.ndarray):
        host = host.base
    return isinstance(getattr(host, "obj", host), Pinned)


def empty(machine, shape, dtype=float, order="C"):
    values = np.empty(shape, dtype, order)
    values.fill(113)  # Memory that was never written is not zero.
    return Array(Block(machine, values.nbytes), values)


def unwrap(argument, replace):
    if isinstance(argument, list):
        return [unwrap(item, replace) for item in argument]
    if isinstance(argument, np.ndarray):
        raise TypeError("a kernel cannot read a NumPy array")
    return replace(argument) if isinstance(argument, Array) else argument


def kernel(machine, function, *arguments, out=None, **options):
    """Queues a NumPy function. A trial on ones gives the result's shape, dtype and layout."""
    inputs = []
    values = unwrap(list(arguments), lambda array: inputs.append(array) or array.values)
    if out is None:
        ones = unwrap(list(arguments), lambda array: np.ones_like(array.values))
        trial = np.asarray(function(*ones, **options))
        out = empty(machine, trial.shape, trial.dtype, "F" if np.isfortran(trial) else "C")
    for array in (*inputs, out):
        machine.require_device(array.device.id)
    target = out.values
    machine.launch(lambda: np.copyto(target, function(*values, **options)), inputs, [out])
    return out


def operator(function):
    return lambda self, other: kernel(self.machine, function, self, other)


class Pointer:
    def __init__(self, array):
        self.array = array

    def copy_from_device_async(self, pointer, size):
        out, source, machine = self.array, pointer.array, self.array.machine
        machine.require_device(out.device.id)
        if not (out.flags.c_contiguous and source.flags.c_contiguous):
            raise ValueError("raw bytes of a strided array are not its elements")
        if not (size == out.nbytes == source.nbytes and out.dtype == source.dtype):
            raise ValueError("a raw copy neither casts nor broadcasts")
        work = functools.partial(np.copyto, out.values, source.values.reshape(out.shape))
        link = source.device.id, out.device.id
        if link[0] != link[1]:  # CuPy turns peer access on for every such copy.
            machine.enable_peer_access(*link)
        with machine.lock:
            machine.launch((lambda: None) if link in machine.lossy else work, [source], [out])
            if out.device.id != source.device.id:
                machine.sent[source.device.id] += size
                machine.received[out.device.id] += size


class Array:
    __array_ufunc__ = None

    def __init__(self, block, values):
        self.block, self.values, self.machine = block, values, block.machine
        self.device = Device(block.machine, block.stream.device)
        for name in ("shape", "ndim", "size", "nbytes", "dtype", "flags"):
            setattr(self, name, getattr(values, name))

    data = property(Pointer)
    T = property(lambda self: Array(self.block, self.values.T))
    __add__, __sub__, __mul__ = map(operator, (np.add, np.subtract, np.multiply))
    __truediv__, __matmul__ = map(operator, (np.divide, np.matmul))
    __eq__, __le__ = map(operator, (np.equal, np.less_equal))

    def __array__(self, *_, **__):
        raise TypeError("a device array does not become a NumPy array unasked")

    def __len__(self):
        return len(self.values)

    def __iadd__(self, other):
        return kernel(self.machine, np.add, self, other, out=self)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return Array(self.block, self.values[index if ... in index else (*index, ...)])

    def __setitem__(self, index, source):
        kernel(self.machine, np.asarray, source, out=self[index])

    def astype(self, dtype, order="K", copy=True):
        if not copy and dtype == self.dtype:
            return self
        return kernel(self.machine, lambda values: values.astype(dtype, order), self)

    def reshape(self, shape):
        values = self.values.reshape(shape)
        if values.size and not np.may_share_memory(values, self.values):
            return self.astype(self.dtype, "C").reshape(shape)
        return Array(self.block, values)

    def _count_transfer(self, host):
        self.machine.require_device(self.device.id)
        if (host.shape, host.dtype) != (self.shape, self.dtype):
            raise ValueError("a transfer neither casts nor broadcasts")
        self.machine.pageable += 0 if is_pinned(host) else host.nbytes

    def set(self, host):
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("only a contiguous array can be set")
        with self.machine.lock:
            self._count_transfer(host)
            self.machine.uploaded += host.nbytes
            # Pinned memory is read when the copy runs, so reusing it early corrupts the data.
            source = host if is_pinned(host) else host.copy()
            self.machine.launch(functools.partial(np.copyto, self.values, source), writes=[self])

    def get(self, out=None, blocking=True):
        out = np.empty(self.shape, self.dtype) if out is None else out
        with self.machine.lock:
            self._count_transfer(out)
            self.machine.downloaded += out.nbytes
            self.machine.launch(functools.partial(np.copyto, out, self.values), reads=[self])
        if blocking:
            self.machine.stream().synchronize()
        return out


def strict_cupy(device_count, free_memory=1 << 30):
    """A new module. Its attribute `machine` has the counts of bytes."""
    machine = Machine(device_count)

    def asarray(host):
        array = empty(machine, host.shape, host.dtype, "F" if np.isfortran(host) else "C")
        array.set(host)
        return array

    def alloc_pinned_memory(size):
        with machine.lock:
            machine.pinned_buffers += 1
        return Pinned(size)

    def enable_peer_access(peer):
        if not machine.enable_peer_access(machine.thread.device, peer):
            raise CUDARuntimeError(704)

    xp = types.ModuleType("cupy")
    xp.machine, xp.ndarray, xp.asarray = machine, Array, asarray
    xp.empty = functools.partial(empty, machine)
    for name in ("add", *KERNELS):
        setattr(xp, name, functools.partial(kernel, machine, getattr(np, name)))
    xp.cuda = types.SimpleNamespace(
        Device=functools.partial(Device, machine),
        Stream=lambda non_blocking: Stream(machine, machine.thread.device),
        get_current_stream=machine.stream,
        alloc_pinned_memory=alloc_pinned_memory,
        driver=types.SimpleNamespace(CUDADriverError=type("CUDADriverError", (RuntimeError,), {})),
        runtime=types.SimpleNamespace(
            CUDARuntimeError=CUDARuntimeError,
            deviceCanAccessPeer=lambda device, peer: 1,
            deviceEnablePeerAccess=enable_peer_access,
            getDeviceCount=lambda: machine.count,
            getDevice=lambda: machine.thread.device,
            setDevice=machine.set_device,
            memGetInfo=lambda: (free_memory, free_memory),
        ),
    )
    return xp
