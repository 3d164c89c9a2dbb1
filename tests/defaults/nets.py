"""Small PyTorch networks as users train them."""

import torch
from torch import nn

import jaxcov


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def fitted(net, x, y, loss=nn.functional.cross_entropy, steps=100):
    optimiser = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(net(torch.tensor(x, dtype=torch.float32)), torch.tensor(y)).backward()
        optimiser.step()
    return net.eval()


def outputs(net, x):
    return net(torch.tensor(x, dtype=torch.float32)).detach().numpy()


class Then(nn.Module):
    """A function of the outputs of some networks."""

    def __init__(self, function, *nets):
        super().__init__()
        self.function, self.nets = function, nn.ModuleList(nets)

    def forward(self, x):
        return self.function(*(net(x) for net in self.nets))


def search(model, x, y=None, evaluations=10_000, **settings):
    return jaxcov.generate("auto", model, x, y, evaluations=evaluations, **settings)
