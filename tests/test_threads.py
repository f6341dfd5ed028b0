"""A sweep gives the same models whatever the number of cores."""

import numpy as np
import torch

import medmicn_short as ms


def test_folds_side_by_side_are_the_folds_in_turn(monkeypatch):
    rng, before, found = np.random.default_rng(1), torch.get_num_threads(), []
    ill, x = rng.random(400) < 0.4, rng.normal(size=(400, 8))
    x[:, :2] += ill[:, None] * [1.2, 0.5]
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    try:
        for threads in (2, 1):
            torch.set_num_threads(threads)
            found.append(ms.shortcut_test(x, ill, 50 + 15 * x[:, 1], n_scales=3, n_seeds=1, device="cpu").models)
    finally:
        torch.set_num_threads(before)
    assert found[0].to_csv() == found[1].to_csv()
