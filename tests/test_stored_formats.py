"""What an earlier release stored still opens. Files in tests/stored are never regenerated; new formats add new ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import medmicn_short as ms

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["model_1_fused_full", "model_1_rulebook_head", "model_2_audited_rulebook"])
def test_a_saved_model_predicts_as_it_did(name):
    model, paths = ms.load_model(STORED / name), sorted(STORED.glob("phantom_*.png"))
    then = pd.read_csv(STORED / name / "expected.csv")
    now = model.predict(paths).join(model.concept_scores(paths))
    assert list(now) == list(then) and len(model.rules)
    np.testing.assert_allclose(now, then, atol=2e-3)
