"""Which rows test a user's model, and that a page tells each group's rate in one way."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import medmicn_short as ms

pytestmark = pytest.mark.usefixtures("brief_sweeps", "blank_figures")


def audit_brightness(cohort, **options):
    """Audit a function whose score is a tenth of the image's mean, so that 0.5 is not its best threshold."""
    reading = {"image_size": 16, "mean": [0], "std": [1], "activation": "none"}
    return ms.audit_model(lambda images: images.mean((1, 2, 3)) / 10, cohort, **reading, **options)


def held_out(audit):
    return (audit.predictions.split == "test").tolist()


@pytest.fixture(scope="module")
def phantom():
    return ms.load_cohort("phantom", patients=60)


def test_a_named_data_set_is_not_tested_on_a_split_that_we_dealt(phantom):
    assert all(held_out(audit_brightness(phantom)))
    assert held_out(audit_brightness(phantom, held_out="split")) == (phantom.table.split == "test").tolist()


def test_the_publishers_test_list_is_followed(phantom):
    listed = phantom.table.patient.isin(phantom.table.patient.unique()[:30])
    published = replace(phantom, listed_test=frozenset(phantom.table.image[listed]))
    assert held_out(audit_brightness(published)) == listed.tolist()
    assert all(held_out(audit_brightness(published, held_out="all")))
    with pytest.raises(ms.InputError, match="None of these images is on the test list"):
        audit_brightness(replace(phantom, listed_test=frozenset()))


def test_only_rows_that_the_user_marked_for_validation_tune_the_threshold(phantom):
    def audit(table):
        return audit_brightness(ms.Cohort.from_table(table, attributes=["age"]))

    assert set(audit(phantom.table).predictions.split) == {"train", "val", "test"}
    unmarked = phantom.table.replace({"split": {"val": "train"}})
    flipped = unmarked.assign(label=unmarked.label.where(unmarked.split == "test", unmarked.label[::-1].to_numpy()))
    one, other = audit(unmarked), audit(flipped)
    assert set(one.predictions.split) == {"train", "test"} and one.summary["threshold"] == other.summary["threshold"]


def test_the_worst_groups_sensitivity_is_that_of_the_table_of_groups():
    cohort = ms.load_cohort("phantom", patients=150)
    audit = ms.audit_cohort(cohort, image_size=32, n_scales=3, n_seeds=1, mitigate="subsample")
    groups = audit.tables["groups"]
    worst = audit.summary["mitigation"]["before"]["worst_group_sensitivity"]
    assert worst == pytest.approx(groups.sensitivity[groups.attribute == "age"].min())


def test_strata_intersections_and_the_first_screen_use_the_same_bands():
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"age": rng.integers(20, 80, 1500), "sex": rng.choice(["F", "M"], 1500)})
    ill = np.arange(1500) % 25 == 0  # so rare that a band has about twelve
    report = ms.fairness_report(np.where(ill & (people.age > 50), 0.9, 0.1), ill, people, stratify_by="sex")
    groups = report.groups
    bands = groups.group[groups.attribute == "age"].tolist()
    assert {name.split(" × ")[0] for name in groups.group[groups.attribute == "age × sex"]} == set(bands)
    assert {name for one in report.summary["age"]["strata"].values() for name in one["too_small"]} <= set(bands)
    assert f"aged {bands[0]}" in repr(report) and f"aged {bands[-1]}" in repr(report)
