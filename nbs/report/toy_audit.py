"""The synthetic audit that the notebooks in this folder word and draw. It is no part of the package.

One feature shows the disease dimly, another shows age, and the ill are older.
"""

import numpy as np
import torch

from medmicn_short.short.sweep import run_sweep
from medmicn_short.short.verdict import AuditMetadata, SweepAnalysis, analyse_sweep
from medmicn_short.data.values import Attribute
from medmicn_short.metrics.predictions import Targets


def toy_evidence(groups: bool = False, classes: tuple[str, ...] = ()) -> SweepAnalysis:
    """An audit of made-up features with a planted shortcut; with `groups`, age is old or young."""
    rng = np.random.default_rng(0)
    label = rng.integers(len(classes), size=2000) if classes else rng.random(2000) < 0.35
    features = rng.normal(size=(2000, 24))
    features[:, :2] += label[:, None]
    age = (48 + 15 * features[:, 1]).clip(0, 120)
    attribute = Attribute("age", (age > 55).astype(int), ("young", "old")) if groups else Attribute("age", age)
    split = np.repeat(["train", "val", "test"], [1200, 200, 600])
    targets = Targets(label, attribute, np.arange(2000) // 2, split, classes)
    subject = AuditMetadata("toy", "no disease", "disease", "models of made-up features", synthetic=True)
    return analyse_sweep(run_sweep(torch.tensor(features), targets, 7, 2, 0, torch.device("cpu")), subject, 0.55, 0)
