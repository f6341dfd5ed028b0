"""What a board signs on: criteria, a fix at every site, and a single new site as the test table."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import medmicn_short as ms
from medmicn_short.api.jobs import ShortSweep, TrainMicn


def site(seed, patients=600, skill=3.0):
    rng, ill = np.random.default_rng(seed), np.arange(patients) % 2
    return pd.DataFrame({"label": ill, "score": expit(skill * (ill - 0.5) + rng.normal(size=patients))})


def test_a_site_that_cannot_show_a_criterion_never_meets_it():
    sites = {
        "usual": site(0),
        "one class": site(1).query("label == 0"),
        "three": site(2, 3),
        "silent": site(3).eval("score = score / 3"),
    }
    floors = dict.fromkeys(["auc", "specificity", "ppv", "npv", "ppv_stated"], 0.01)
    result = ms.validate(None, sites, threshold=0.5, prevalence=0.1, criteria={"at_least": floors})
    status = result.criteria.pivot(index="site", columns="criterion", values="status")
    assert (status.loc["usual"] == "met").all() and (status.loc[["one class", "three"]] == "not shown").all(axis=None)
    assert set(status.columns[status.loc["silent"] == "not shown"]) == {"ppv", "ppv_stated"}
    performance = result.performance.set_index("site")
    assert performance.auc[["one class", "three"]].isna().all() and np.isnan(performance.ppv["silent"])
    assert result.verdict == "not shown"


def test_a_lucky_few_do_not_meet_a_high_floor():
    few = pd.DataFrame({"label": [1] * 20 + [0] * 200, "score": np.r_[np.linspace(0.6, 0.9, 20), 0.61, [0.1] * 199]})
    patient = np.repeat(np.arange(205), [100] * 5 + [1] * 200)
    lopsided = pd.DataFrame({"patient": patient, "label": 1 * (patient < 105)})
    lopsided["score"] = np.where((patient < 90), 0.9, 0.1)
    criteria = {"at_least": {"auc": 0.9, "sensitivity": 0.9}}
    found = ms.validate(None, {"few": few, "lopsided": lopsided}, threshold=0.5, criteria=criteria).criteria
    assert (found.value > 0.97).all() and (found.status == "not shown").all() and (found.more_patients > 0).all()


def test_a_correction_that_harms_a_new_site_is_not_recommended():
    known = {name: site(seed, skill=1).assign(fixed=site(seed, skill=2).score) for seed, name in enumerate("AB")}
    new = site(2, skill=1).assign(fixed=site(2, skill=0.2).score)

    def judge(**more):
        return ms.validate(None, known | more, threshold=0.5, after="fixed")

    harmed, unseen = judge(new=new), judge(new=new[:6])
    assert harmed.recommendation == "harms" and harmed.changes.query("loses").site.tolist() == ["new"]
    assert unseen.recommendation == "recommended" and unseen.changes.query("too_small").site.tolist() == ["new"]


@pytest.fixture
def tables(tmp_path):
    """Two known sites, and a table of a third alone."""
    for seed, (name, sites) in enumerate({"table": ["north", "south"], "test_table": ["new"]}.items()):
        table = ms.load_cohort("phantom", seed=seed, patients=[120, 40][seed]).table.drop(columns="split")
        where = np.array(sites)[pd.factorize(table.patient)[0] % len(sites)]
        table.assign(patient=name + table.patient, site=where).to_csv(tmp_path / f"{name}.csv", index=False)
    return {name: str(tmp_path / f"{name}.csv") for name in ("table", "test_table")}


@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_a_remedy_for_the_site_can_be_checked_at_a_single_new_one(tables, tmp_path):
    small = {"image_size": 32, "n_scales": 3, "n_seeds": 1, "out_dir": str(tmp_path / "out")}
    audit = ShortSweep(attribute="site", mitigate="reweight", **small, **tables).run()
    assert "one site only" in str(audit)
    scores, new = pd.read_csv(tmp_path / "out/mitigation_scores.csv"), pd.read_csv(tables["test_table"])
    assert set(scores.image[scores.site == "new"]) == set(new.image) and scores.site.nunique() == 3
    assert not set(scores.patient) & set(audit.predictions.query("split != 'test'").patient)
    for folder, column in {"baseline_model": "score", "model": "after"}.items():
        risks = ms.load_model(tmp_path / "out" / folder).predict(scores.image)["1"]
        assert risks.reset_index(drop=True).corr(scores[column], method="spearman") > 0.99
    both = {"threshold": 0, "after": "after", "after_threshold": 0}
    changes = ms.validate(None, {"all": scores[["patient", "label", "score", "after"]]}, **both).changes
    own = audit.mitigation.comparison.query("test_set == 'natural'").set_index("measure").loc[changes.measure]
    assert changes[["before", "after"]].to_numpy() == pytest.approx(own[["before", "after"]].to_numpy())


@pytest.mark.usefixtures("blank_figures")
def test_a_classifier_is_tested_on_a_single_new_site(tables, tmp_path):
    small = {"head": "cbm", "depth": "head", "image_size": 32, "epochs": 1, "out_dir": str(tmp_path / "out")}
    TrainMicn(concepts="nodule", attributes="site", **small, **tables).run()
    tested = pd.read_csv(tmp_path / "out/predictions.csv").query("split == 'test'")
    assert set(tested.image) == set(pd.read_csv(tables["test_table"]).image)
    with pytest.raises(ms.InputError, match="not both"):
        TrainMicn(folds=3, **tables)
