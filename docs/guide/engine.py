"""One Mamba-2 scan over a synthetic prompt, whose length is the argument."""

import sys

import torch
from torch import Tensor

HEADS, HEAD_SIZE, STATE_SIZE = 16, 64, 64


def block(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, state: Tensor) -> list[Tensor]:
    """The outputs of some tokens, and the state after them."""
    total = log_decay.cumsum(dim=1)
    decay = (total - total.mT).exp().tril()
    y = (decay * (c @ b.mT)) @ x + total.exp() * (c @ state)
    last = total[:, -1:]
    return [y, last.exp() * state + b.mT @ ((last - total).exp() * x)]


def scan(*inputs: Tensor) -> Tensor:
    state = torch.zeros(HEADS, STATE_SIZE, HEAD_SIZE)
    x, log_decay, b, c = inputs
    y, state = block(x, log_decay, b, c, state)
    return y


def main() -> None:
    tokens = int(sys.argv[1])
    torch.manual_seed(0)
    x, log_decay = torch.randn(HEADS, tokens, HEAD_SIZE), torch.rand(HEADS, tokens, 1) / -100
    b, c = torch.randn(2, 1, tokens, STATE_SIZE)
    print(scan(x, log_decay, b, c)[:, -1].argmax(dim=-1).tolist())


if __name__ == "__main__":
    main()
