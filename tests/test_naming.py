"""Audits of concept models, run as users run them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from runs import summary_of

import medmicn_short as ms


def test_a_tag_that_no_concept_names_is_found_in_the_bypass(bypass_run):
    summary, page = summary_of(bypass_run), (bypass_run / "out/report.html").read_text()
    assert summary["carriers"][0]["name"] == "bypass" and "do not explain it" in page
    remedies = pd.read_csv(bypass_run / "out/remedies.csv")
    assert "bypass" in set(remedies.dropped) and "bypass" not in summary["mitigation"]["dropped"]
    assert {"baseline", "concepts", "subsample", "reverse"} == set(remedies.method)


@pytest.mark.parametrize("head", ["fused", "rulebook"])
@pytest.mark.usefixtures("brief_sweeps")
def test_three_classes_and_automatic_labels(head, tmp_path):
    cohort = ms.load_cohort("phantom", patients=200, association=2)
    label = np.select([cohort.table.label == "1", cohort.table["plate-like opacity"] == 1], ["wet", "flat"], "clear")
    cohort = replace(cohort, table=cohort.table.assign(label=label), classes=("clear", "flat", "wet"))
    cohort = replace(cohort, automatic_concepts=True)
    audit = ms.audit_cohort(cohort, model="micn", head=head, image_size=32, n_scales=3, n_seeds=1)
    audit.save(tmp_path)

    found = audit.summary["contributions"]
    test, scores = audit.evidence.targets.part("test"), audit.evidence.baseline.scores
    leads, slopes = (scores - scores.mean(0))[:, audit.evidence.targets.split == "test"], []
    for code in range(3):
        age = test.attribute.values[test.label == code]
        slopes.append(abs(np.polyfit(age, leads[code, test.label == code], 1)[0]) * age.std())
    shared_out = sum(part["contribution"] for part in found["parts"])
    assert [shared_out, found["total"]] == pytest.approx([np.mean(slopes)] * 2, rel=1e-3)
    assert not audit.summary["cohort"]["cross_fitted"] and "are automatic" in (tmp_path / "report.html").read_text()
    assert set(pd.read_csv(tmp_path / "groups.csv")["class"]) == set(cohort.classes)
