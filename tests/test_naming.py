"""Audits of concept models, run as users run them."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from runs import summary_of

import medmicn_short as ms
from medmicn_short.api.jobs import ShortSweep


def test_the_tutorial_names_the_planted_concept_and_removes_it(tutorial_run):
    summary = summary_of(tutorial_run)
    assert (summary["verdict"], summary["carriers"][0]["name"]) == ("shortcut", "aortic calcification")
    assert summary["mitigation"]["after"]["unfairness"] < summary["mitigation"]["before"]["unfairness"] / 2
    assert not ms.load_model(tutorial_run / "out/model").rules.rule.str.contains("aortic").any()
    assert ms.load_model(tutorial_run / "out/baseline_model").rules.rule.str.contains("aortic").any()
    cells = json.loads((tutorial_run / "out.ipynb").read_text())["cells"]
    explorer = next(cell for cell in cells if "ms.explore(" in "".join(cell["source"]))
    kinds = {kind for output in explorer["outputs"] for kind in output.get("data", {})}
    assert "image/png" in kinds and not any("widget" in kind for kind in kinds)


@pytest.mark.usefixtures("blank_figures", "honest_steps")
def test_a_tag_that_no_concept_names_is_found_in_the_bypass(tmp_path):
    table = ms.load_cohort("phantom", patients=700, association=2).table.drop(columns="split")
    tagged = np.random.default_rng(0).random(len(table)) < np.where(table.label == "1", 0.9, 0.1)
    for row, path in table.image[tagged].items():
        ImageDraw.Draw(image := Image.open(path)).rectangle((6, 6, 18, 18), fill=255)
        table.loc[row, "image"] = str(tmp_path / f"{row}.png")
        image.save(table.image[row])
    table.assign(site=np.where(tagged, "B", "A")).to_csv(tmp_path / "labels.csv", index=False)
    data = {"table": str(tmp_path / "labels.csv"), "attribute": "site", "concepts": "basal haze, nodule"}
    small = {"image_size": 64, "n_scales": 3, "n_seeds": 2, "cross_fit": False, "out_dir": str(tmp_path / "out")}
    audit = ShortSweep(model="micn", mitigate="concepts", protect="Bypass", **data, **small).run()

    assert (
        audit.summary["carriers"][0]["name"] == "bypass"
        and "do not explain it" in (tmp_path / "out/report.html").read_text()
    )
    assert max(divmod(int(audit.naming.where.overlap.argmax()), 64)) < 12
    remedies = pd.read_csv(tmp_path / "out/remedies.csv")
    assert "bypass" in set(remedies.dropped) and "bypass" not in audit.summary["mitigation"]["dropped"]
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
