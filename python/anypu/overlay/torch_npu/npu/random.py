"""Each device's default generator. None of these starts the device."""

from collections.abc import Iterable

import torch

from anypu._native import C

from ._device import DeviceLike, device_count, existing_index, is_available, starts_a_card

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: DeviceLike = None) -> torch.Generator:
    return C.npu.default_generator(existing_index(device))


def _all_generators() -> tuple[torch.Generator, ...]:
    return tuple(_generator(index) for index in range(device_count()))


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    """16 bytes: the seed, then the offset."""
    starts_a_card("torch.npu.get_rng_state")
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    if new_state.device.type == "npu":
        C.npu.note_finding(
            "kernel-limit",
            "set_rng_state",
            'A card takes a random state only from the CPU, and map_location="npu" moves it too.',
            evidence="Ascend/pytorch torch_npu/csrc/aten/NPUGeneratorImpl.cpp",
            instead="Pass state.cpu().",
            error=TypeError,
            code=2,
            words="RNG state must be a torch.ByteTensor",
        )
        new_state = new_state.cpu()
    # No operator may run for a plain state, since PyTorch also restores it under a fake tensor mode.
    _generator(device).set_state(new_state.contiguous())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    if is_available():
        _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in _all_generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    if is_available():
        _generator().seed()


def seed_all() -> None:
    """Gives every device the same fresh seed."""
    if is_available():
        manual_seed_all(_generator().seed())


def initial_seed() -> int:
    starts_a_card("torch.npu.initial_seed")
    return _generator().initial_seed()
