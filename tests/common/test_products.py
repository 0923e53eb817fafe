import pytest
import torch
from torch import nn
from torch.nn import functional

from common import products


@pytest.fixture
def calls(monkeypatch):
    """As on an AMD processor. Holds the shapes that were left to torch's own linear."""
    plain, shapes = functional.linear, []

    def noting(inputs, weight, bias=None):
        shapes.append(tuple(weight.shape))
        return plain(inputs, weight, bias)

    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(functional, "linear", noting)
    return shapes


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs torch for x86")
def test_large_layers_go_through_onednn_and_give_the_same_output(calls):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.Linear(1024, 8, bias=False))
    inputs = torch.randn(5, 3, 512).transpose(0, 1)
    expected = model(inputs)
    calls.clear()
    products.speed_up(model)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs), expected)
    assert calls == [(8, 1024)]


def test_a_layer_that_trains_keeps_its_gradient(calls):
    layer = nn.Linear(512, 1024)
    products.speed_up(layer)
    layer(torch.ones(2, 512)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((1024, 512), 2.0))
