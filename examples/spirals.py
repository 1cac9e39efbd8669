"""The data and the model of the loop examples. Neither knows of stoker."""

import torch
from torch import nn
from torch.utils.data import Dataset

ARMS = 3


class Spirals(Dataset):
    """Points on three spiral arms, labelled by arm. `jitter` shakes them at each read."""

    def __init__(self, size: int, jitter: float = 0.0) -> None:
        self.labels, self.jitter = torch.arange(size) % ARMS, jitter
        radius = torch.linspace(0.2, 2, size)
        angle = 2 * radius + self.labels * (2 * torch.pi / ARMS)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.points[index] + self.jitter * torch.randn(2), self.labels[index]


def make_model(hidden: int = 64) -> nn.Module:
    return nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, ARMS))
