import numpy as np
import pytest
import torch

from stoker.esm.data.labels import Task
from stoker.esm.train.probe import PENALTIES, Rows, constant_output, fit_probe


def embeddings(count):
    """Features that differ little around a large mean, as those of variants do; one is constant."""
    generator = torch.Generator().manual_seed(0)
    signal = torch.randn(count, 12, generator=generator) @ torch.randn(12, 12, generator=generator)
    signal[:, -1] = 0
    return 0.3 + 0.005 * signal, signal + torch.randn(count, 12, generator=generator)


def test_regression_is_the_ridge_with_the_lowest_validation_error():
    x, noisy = embeddings(60)
    y = noisy[:, 0].double()
    probe = fit_probe(Rows(x[:30], y[:30]), Rows(x[30:], y[30:]), Task())
    x, y = x.double().numpy()[:, :-1], y.numpy()
    z, mean = (x - x[:30].mean(0)) / x[:30].std(0), y[:30].mean()
    ridges = {
        penalty: np.linalg.solve(
            z[:30].T @ z[:30] + 30 * penalty * np.eye(11), z[:30].T @ (y[:30] - mean)
        )
        for penalty in PENALTIES
    }
    best = min(ridges, key=lambda p: np.square(z[30:] @ ridges[p] + mean - y[30:]).mean())
    assert PENALTIES[-1] < probe.penalty == best < PENALTIES[0]
    np.testing.assert_allclose(probe.weight[0], [*ridges[best], 0], atol=2e-3)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("validates", [False, True])
def test_logistic_regression_reaches_its_optimum(multi_label, validates):
    x, noisy = embeddings(200)
    y = (noisy[:, :3] > 0 if multi_label else noisy[:, :3].argmax(1)).double()
    task = Task(classes=tuple("abc"), multi_label=multi_label)
    validation = Rows(x[150:], y[150:]) if validates else None
    probe = fit_probe(Rows(x[:150], y[:150]), validation, task)
    z = (x[:150] - probe.mean) / probe.deviation
    logits = z @ probe.weight.T + probe.bias
    if multi_label:
        errors = (logits.sigmoid() - y[:150].float()) / 3
    else:
        errors = logits.softmax(1) - torch.eye(3)[y[:150].long()]
    assert (errors.T @ z / 150 + 2 * probe.penalty * probe.weight).abs().max() < 1e-3
    assert errors.mean(0).abs().max() < 1e-3 and probe.penalty < 0.1


def test_a_constant_is_the_frequency_of_each_class():
    output = constant_output(torch.tensor([0.0] * 7 + [2.0] * 2), Task(classes=tuple("abc")))
    assert output.softmax(0).tolist() == pytest.approx([7.5 / 10.5, 0.5 / 10.5, 2.5 / 10.5])
