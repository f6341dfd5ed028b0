"""The test of unfairness where groups are small, as a user meets it."""

import numpy as np
import pandas as pd
import pytest

import medmicn_short as ms
from medmicn_short.data.values import make_attribute
from medmicn_short.metrics.fairness import judge_errors, rate_table, unfairness_p
from medmicn_short.metrics.predictions import Predictions, Targets


def table_of(counts):
    """A row a patient, from each group's (ill, missed, healthy, false alarms)."""
    rows = []
    for group, (ill, missed, healthy, alarms) in counts.items():
        rows += [(group, 1, 1.0 * (n >= missed)) for n in range(ill)]
        rows += [(group, 0, 1.0 * (n < alarms)) for n in range(healthy)]
    return pd.DataFrame(rows, columns=["site", "label", "score"])


FALSE_ALARM = table_of({"majority": (100, 10, 100, 10), "minority": (10, 0, 10, 0)})
MISSED_SITE = table_of({f"s{n}": (10, 10 if n == 5 else 1, 10, 1) for n in range(6)})


def report_of(table, **options):
    return ms.fairness_report(table.score, table.label, table[["site"]], **options)


def cases_of(table, patient=None):
    patient = np.arange(len(table)) if patient is None else patient
    return Targets(table.label.to_numpy() == 1, make_attribute(table.site), patient, np.full(len(table), "test"))


def test_a_small_group_without_errors_is_no_gap_and_no_certainty():
    report = report_of(FALSE_ALARM)
    assert report.summary["site"]["unfair"] is False and report.summary["site"]["p_value"] > 0.2
    minority = report.groups.set_index("group").loc["minority"]
    assert minority.sensitivity_low < 0.75 and minority.calibration_high > 0.1


def test_the_site_that_misses_its_ill_patients_is_named():
    report = report_of(MISSED_SITE)
    found = report.summary["site"]
    assert found["unfair"] and found["p_value"] < 1e-5
    assert [(one["group"], one["rate"]) for one in found["worst_groups"]] == [("s5", "sensitivity")]
    assert "Sensitivity is 0.0% for s5 (10 patients), against 90.0% for the rest" in str(report.sections[1])
    assert "Of the 10 patients with the condition whose site is s5, 10 were missed" in repr(report)


def test_one_patient_with_a_hundred_images_neither_makes_a_gap_nor_hides_one():
    for table, unfair in [(FALSE_ALARM, False), (MISSED_SITE, True)]:
        patient = np.r_[np.arange(len(table)), [0] * 99]  # the first patient, whom the model misses
        assert report_of(table.iloc[patient].reset_index(), patient=patient).summary["site"]["unfair"] is unfair


@pytest.mark.parametrize(
    "table",
    [
        FALSE_ALARM,
        MISSED_SITE,
        table_of({"a": (100, 10, 100, 10), "b": (2, 1, 18, 2)}),
        table_of({"a": (100, 10, 100, 10), "b": (1, 0, 2, 0)}),
        table_of({"a": (4, 1, 100, 10), "b": (4, 3, 100, 10)}),
        table_of({"a": (50, 0, 50, 0), "b": (50, 0, 50, 0)}),
    ],
)
def test_the_audit_and_the_subgroup_findings_agree(table):
    predictions = Predictions.from_folds(cases_of(table), [table.score.to_numpy()], [0.5])
    report, baseline = report_of(table), judge_errors(predictions)
    found = report.summary["site"]
    assert (found["unfair"], found["reason"]) == (baseline.unfair, baseline.reason)
    if found["unfair"] is not None:
        assert found["p_value"] == baseline.p_value == unfairness_p(table.score.to_numpy(), cases_of(table))
    ends = report.groups[["sensitivity_low", "sensitivity_high"]][1:]
    np.testing.assert_allclose(rate_table(predictions).query("rate == 'tpr'")[["low", "high"]], ends)


def test_false_alarms_are_rare_with_a_minority_of_50_in_1000():
    rng, site = np.random.default_rng(0), np.repeat(["minority", "majority"], [50, 950])
    targets = cases_of(pd.DataFrame({"site": site, "label": np.arange(1000) % 5 == 0}))
    alarms = [unfairness_p(targets.label ^ (rng.random(1000) < 0.1), targets) < 0.05 for _ in range(200)]
    assert np.mean(alarms) < 0.09
