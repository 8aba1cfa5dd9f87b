"""Which device and number format to compute in, and how arrays get there."""

import re
import warnings

import numpy as np
import torch

from tunesemble.core.errors import InputError


def best_device() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cuda":
        return device
    if not (cards := usable_cards()):
        warnings.warn(
            f"torch {torch.__version__} has no kernels for this GPU, so the CPU is used.", stacklevel=1
        )
        return torch.device("cpu")
    if torch.cuda.current_device() not in cards:
        torch.cuda.set_device(cards[0])
    return device


def usable_cards() -> list[int]:
    """The CUDA devices that this build of torch can compute on. Asking takes none of their memory."""
    if not torch.cuda.is_available():  # With too old a driver, `device_count` would still count them.
        return []
    builds = torch.cuda.get_arch_list()
    return [
        card
        for card in range(torch.cuda.device_count())
        if not builds or any(_runs_on(build, torch.cuda.get_device_capability(card)) for build in builds)
    ]


def _runs_on(build: str, capability: tuple[int, int]) -> bool:
    """Machine code suits later cards of its generation, PTX every later card, and an "a" build just one."""
    if not (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", build)):
        return True  # ROCm names its builds otherwise.
    built_for = int(found[2]), int(found[3])
    if found[4] == "a":
        return capability == built_for
    return capability >= built_for and (
        capability[0] == built_for[0] or (found[1], found[4]) == ("compute", "")
    )


def is_broken(device: torch.device) -> bool:
    """After a fault such as an illegal address, every CUDA call of this process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bfloat16" and lacks_bfloat16:
        raise InputError(
            f"recipe.precision is bfloat16, which the {torch.cuda.get_device_name(device)} lacks. "
            "Use auto, float16 or float32."
        )
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.float16 if lacks_bfloat16 else torch.bfloat16
    # Without its own instructions, bfloat16 is slower than float32.
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":  # A plain copy would wait for all the work that the GPU has queued.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
