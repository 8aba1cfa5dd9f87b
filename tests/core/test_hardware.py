"""The choice of device and precision, with torch's answers about the cards played by the test."""

import pytest
import torch

from tunesemble.core.errors import InputError
from tunesemble.core.hardware import best_device, compute_dtype, usable_cards
from tunesemble.search.cluster.nodes import gpu_memories

CUDA = torch.device("cuda")
BUILDS = ["sm_75", "sm_80", "sm_90a", "sm_100f", "compute_120"]


@pytest.fixture
def cards(monkeypatch):
    """The compute capability of each card, for the test to fill in."""
    cards, current = [], [0]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: CUDA)
    answers = {
        "is_available": lambda: True,
        "device_count": cards.__len__,
        "get_arch_list": lambda: BUILDS,
        "get_device_capability": cards.__getitem__,
        "get_device_name": lambda device: "Tesla T4",
        "current_device": lambda: current[-1],
        "set_device": current.append,
        "is_bf16_supported": lambda including_emulation: including_emulation or cards[current[-1]] >= (8, 0),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return cards


def test_only_cards_that_the_build_has_kernels_for_are_used(cards):
    cards += [(7, 0), (7, 5), (8, 9), (9, 0), (9, 1), (10, 3), (11, 0), (13, 0)]
    assert [cards[card] for card in usable_cards()] == [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)]
    assert best_device() == CUDA and torch.cuda.current_device() == 1


def test_without_kernels_the_cpu_is_used_aloud(cards):
    cards.append((6, 1))
    with pytest.warns(UserWarning, match="no kernels for this GPU"):
        assert best_device().type == "cpu"


def test_cards_behind_too_old_a_driver_are_not_counted(cards, monkeypatch):
    cards.append((8, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_memories() == []


def test_bfloat16_is_neither_chosen_nor_accepted_on_a_card_without_it(cards):
    cards.append((7, 5))
    assert compute_dtype("auto", CUDA) == torch.float16
    with pytest.raises(InputError, match="bfloat16, which the Tesla T4 lacks"):
        compute_dtype("bfloat16", CUDA)
