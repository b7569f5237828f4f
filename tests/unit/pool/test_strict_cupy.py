"""The stand-in catches the mistakes that the pool's tests rely on it to catch."""

import numpy as np
import pytest

from tests.unit.pool.streams import EarlyFreeError, MissingEventError, WrongDeviceError
from tests.unit.pool.strict_cupy import strict_cupy


@pytest.fixture
def xp():
    return strict_cupy(2)


def pull(xp, source, event=None):
    with xp.cuda.Device(1):
        out = xp.empty(source.shape, source.dtype)
        if event:
            xp.cuda.get_current_stream().wait_event(event)
        out.data.copy_from_device_async(source.data, source.nbytes)
    return out


def test_work_is_deferred_and_bytes_are_counted(xp):
    source = xp.arange(4.0)
    copy = pull(xp, source, xp.cuda.get_current_stream().record())
    assert copy.values.tolist() != [0, 1, 2, 3]
    with copy.device:
        assert copy.get().tolist() == [0, 1, 2, 3]
    assert (xp.machine.sent, xp.machine.received, xp.machine.pageable) == ({0: 32}, {1: 32}, 32)


def test_a_kernel_on_the_wrong_device(xp):
    array = xp.zeros(4)
    with xp.cuda.Device(1), pytest.raises(WrongDeviceError):
        array + 1


def test_a_copy_without_an_event_or_with_one_recorded_too_early(xp):
    too_early = xp.cuda.get_current_stream().record()
    source = xp.zeros(4)
    for event in (None, too_early):
        with pytest.raises(MissingEventError):
            pull(xp, source, event)


def test_a_source_that_is_overwritten_during_its_copy(xp):
    source = xp.zeros(4)
    pull(xp, source, xp.cuda.get_current_stream().record())
    with pytest.raises(MissingEventError):
        source += 1


def test_a_source_that_dies_during_its_copy(xp):
    source = xp.zeros(4)
    pull(xp, source, xp.cuda.get_current_stream().record())
    del source
    assert xp.machine.early_frees
    with pytest.raises(EarlyFreeError):
        xp.empty(4)


def test_a_strided_array_does_not_cross_devices(xp):
    with pytest.raises(ValueError, match="strided"):
        pull(xp, xp.zeros(4)[::2])


def test_a_pinned_buffer_that_is_reused_early_corrupts_its_upload(xp):
    buffer = np.frombuffer(xp.cuda.alloc_pinned_memory(8))
    array = xp.empty(1)
    array.set(buffer)
    buffer[0] = 5
    assert array.get().tolist() == [5]
