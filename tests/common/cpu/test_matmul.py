import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from common.cpu import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs torch for x86")


@pytest.fixture
def calls(monkeypatch):
    """As on an AMD processor. Holds the shapes that were left to torch's own linear."""
    plain, shapes = functional.linear, []

    def noting(inputs, weight, bias=None):
        shapes.append(tuple(weight.shape))
        return plain(inputs, weight, bias)

    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(functional, "linear", noting)
    return shapes


def test_large_layers_go_through_onednn_and_give_the_same_output(calls):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.Linear(1024, 8, bias=False))
    inputs = torch.randn(5, 3, 512).transpose(0, 1)
    expected = model(inputs)
    calls.clear()
    matmul.speed_up(model)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs), expected)
    assert calls == [(8, 1024)]


@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_that_trains_gets_the_gradients_of_torchs_own(calls, bias):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(512, 1024, bias), torch.randn(5, 3, 512, requires_grad=True)
    leaves, arriving = [inputs, *layer.parameters()], torch.randn(1024, 5, 3).permute(2, 1, 0)
    expected = torch.autograd.grad(layer(inputs.transpose(0, 1)), leaves, arriving)
    calls.clear()
    matmul.speed_up(layer)
    found = torch.autograd.grad(layer(inputs.transpose(0, 1)), leaves, arriving)
    torch.testing.assert_close(found, expected)
    assert not calls


@pytest.mark.parametrize("amd", [False, True])
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("sizes", [(4100, 70, 3), (3, 4100, 70), (1, 70, 4100), (3, 70, 4100)])
def test_a_product_fills_its_result_or_adds_to_it_in_any_layout(monkeypatch, amd, add, sizes):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: amd)
    torch.manual_seed(0)
    rows, inner, columns = sizes
    for flips in itertools.product([False, True], repeat=3):
        result, left, right = (
            torch.randn(width, height).T if flip else torch.randn(height, width)
            for flip, (height, width) in zip(
                flips, [(rows, columns), (rows, inner), (inner, columns)], strict=True
            )
        )
        expected = left.double() @ right.double() + add * result
        if not add:
            result.fill_(torch.nan)
        matmul.multiply_into(result, left, right, add)
        torch.testing.assert_close(result.double(), expected, atol=1e-3, rtol=0)
