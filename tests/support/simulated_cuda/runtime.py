"""`torch.cuda`, for one card. Each function takes the real one's arguments, so that a wrong call fails here too."""

from contextlib import nullcontext

import torch

from tests.support.simulated_cuda.allocator import memory
from tests.support.simulated_cuda.kernels import generator
from tests.support.simulated_cuda.syncs import note_sync


def _set_memory_fraction(fraction, device=None):
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    memory.fraction = fraction


class _Stream:
    """Every operator has finished when it returns, so streams and events have nothing to order."""

    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, stream):
        pass

    def is_capturing(self):
        return False

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or _Event()

    def synchronize(self):
        note_sync("synchronize")


class _Event:
    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        note_sync("synchronize")


class _GeneratorType(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_GeneratorType):
    """A CPU generator that reports the device it was made for."""

    def __new__(cls, device="cpu"):
        instance = super().__new__(cls)
        instance._device = torch.device(device)
        return instance

    @property
    def device(self):
        return self._device


def _reset_peak(device=None):
    memory.peak = memory.allocated


def _empty_host_cache():
    memory.host_cache_releases += 1


def install(card):
    torch._C._host_emptyCache = torch._C._accelerator_emptyHostCache = _empty_host_cache
    torch.Generator = _Generator
    torch.accelerator.current_stream = lambda device=None: _Stream()
    vars(torch.cuda).update(
        # Activation checkpointing restores the device's generator only once this is set.
        _initialized=True,
        init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: nullcontext(),
        get_device_name=lambda device=None: card.name,
        get_device_capability=lambda device=None: card.capability,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_86", "sm_90"],
        get_device_properties=lambda device=None: card,
        is_bf16_supported=lambda including_emulation=True: including_emulation or card.is_ampere_or_later,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: note_sync("synchronize"),
        Stream=_Stream,
        Event=_Event,
        current_stream=lambda device=None: _Stream(),
        stream=lambda stream: nullcontext(),
        mem_get_info=lambda device=None: (memory.free, memory.capacity),
        memory_allocated=lambda device=None: memory.allocated,
        memory_reserved=lambda device=None: memory.allocated,
        max_memory_allocated=lambda device=None: memory.peak,
        max_memory_reserved=lambda device=None: memory.peak,
        reset_peak_memory_stats=_reset_peak,
        set_per_process_memory_fraction=_set_memory_fraction,
        get_per_process_memory_fraction=lambda device=None: memory.fraction,
        empty_cache=lambda: None,
        default_generators=(generator,),
        get_rng_state=lambda device="cuda": generator.get_state(),
        set_rng_state=lambda new_state, device="cuda": generator.set_state(new_state),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
    )
