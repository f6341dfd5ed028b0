"""The synthetic audit that the notebooks in this folder word and draw. It is no part of the package.

One feature shows the disease dimly, another shows age, and the ill are older.
"""

import numpy as np
import pandas as pd

import medmicn_short as ms


def toy_audit(groups: bool = False, classes: tuple[str, ...] = ()) -> ms.Audit:
    """An audit of made-up features with a planted shortcut; with `groups`, age is old or young."""
    rng = np.random.default_rng(0)
    label = rng.integers(len(classes), size=2000) if classes else 1 * (rng.random(2000) < 0.35)
    features = rng.normal(size=(2000, 24))
    features[:, :2] += label[:, None]
    age = (48 + 15 * features[:, 1]).clip(0, 120)
    age = pd.Series(np.where(age > 55, "old", "young") if groups else age, name="age")
    disease = pd.Series(np.array(classes)[label] if classes else label, name="disease")
    split = np.repeat(["train", "val", "test"], [1200, 200, 600])
    size = {"n_scales": 3, "n_seeds": 1} if classes else {"n_scales": 7, "n_seeds": 2}
    return ms.shortcut_test(features, disease, age, np.arange(2000) // 2, split, min_auc=0.55, **size)
