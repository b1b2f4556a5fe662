"""Adapters as peft writes them."""

import copy

import pytest

from tests import tiny
from tests.oracle import reference

IDS = tiny.random_ids(16)


def train(base, folder, **settings):
    """Save an adapter whose every trainable tensor has moved, and return its logits."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(reference(base)), peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=False)
        return model(torch.tensor([IDS])).logits[0].numpy()
