"""A doubtful verdict is judged on further splits, whatever the number of cores."""

import numpy as np
import pytest
import torch

import medmicn_short as ms


def faint_shortcut(**options):
    rng = np.random.default_rng(1)
    ill, x = rng.random(400) < 0.4, rng.normal(size=(400, 8))
    x[:, :2] += ill[:, None] * [1.2, 0.5]
    return ms.shortcut_test(x, ill, 50 + 15 * x[:, 1], n_scales=11, n_seeds=1, min_auc=0.5, device="cpu", **options)


@pytest.fixture
def two_threads(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_the_report_says_how_many_splits_gave_the_verdict(monkeypatch, blank_figures, two_threads, tmp_path):
    monkeypatch.setattr("medmicn_short.short.verdict.SURE", 1e-6)  # no first split is clear enough
    audit = faint_shortcut(n_splits=5)
    torch.set_num_threads(1)
    alone = faint_shortcut(n_splits=1)
    assert (audit.summary["splits"], alone.summary["splits"], alone.summary["stability"]) == (5, 1, None)
    assert audit.summary["p_trend"] != alone.summary["p_trend"] and 0 <= audit.summary["stability"] <= 1
    assert audit.models.to_csv() == alone.models.to_csv(), "the first split is the same, side by side or in turn"
    audit.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "the verdict is from 5 splits" in page and "which gave 5 splits" in page
    assert ("(borderline)" in page) == audit.summary["borderline"]


def test_a_users_own_split_is_never_dealt_again():
    with pytest.raises(ms.InputError, match="`n_splits` deals the patients again"):
        faint_shortcut(split=np.repeat(["train", "val", "test"], [250, 50, 100]), cross_fit=True, n_splits=3)
