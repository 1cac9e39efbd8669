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


@pytest.mark.parametrize(("held_out", "is_tie_broken"), [(400, False), (5, True)])
def test_regression_is_the_ridge_that_validation_and_then_leave_one_out_choose(
    held_out, is_tie_broken
):
    x, noisy = embeddings(30 + held_out)
    y = noisy[:, 0].double()
    probe = fit_probe(Rows(x[:30], y[:30]), Rows(x[30:], y[30:]), Task())
    x, y = x.double().numpy()[:, :-1], y.numpy()
    z = np.c_[(x - x[:30].mean(0)) / x[:30].std(0), np.ones(len(x))]

    def ridge(penalty, without=range(0)):
        a, b = np.delete(z[:30], without, 0), np.delete(y[:30], without)
        return np.linalg.solve(a.T @ a + np.diag([30 * penalty] * 11 + [0]), a.T @ b)

    squares = {p: np.square(z[30:] @ ridge(p) - y[30:]) for p in PENALTIES}
    lowest = min(PENALTIES, key=lambda p: squares[p].mean())
    excess = {p: squares[p] - squares[lowest] for p in PENALTIES}
    tied = [p for p in PENALTIES if excess[p].mean() <= excess[p].std() / held_out**0.5]
    best = min(tied, key=lambda p: sum((z[i] @ ridge(p, [i]) - y[i]) ** 2 for i in range(30)))
    assert PENALTIES[-1] < probe.penalty == best < PENALTIES[0]
    assert (best != lowest) == is_tie_broken
    np.testing.assert_allclose(probe.weight[0], [*ridge(best)[:-1], 0], atol=2e-3)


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
