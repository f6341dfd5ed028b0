"""Two results folders side by side: what is paired, what is not, and what is refused."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import medmicn_short as ms
from medmicn_short.api.cli import main

pytestmark = pytest.mark.usefixtures("brief_sweeps", "blank_figures")
STORED = Path(__file__).parent / "stored"


def audit(folder, cohort, shareable=False, **options):
    """Save what a comparison reads of an audit, without the cost of its figures."""
    report = ms.audit_cohort(cohort, image_size=32, n_scales=3, n_seeds=1, **options)
    vars(report)["sections"] = report.sections[-1:]
    report.save(folder, shareable)
    return report


def test_runs_on_images_are_paired_by_their_contents(tmp_path, capsys):
    cohort, (a, b) = ms.load_cohort("phantom", patients=200), (tmp_path / "a", tmp_path / "secret_b")
    renamed = replace(cohort, written={path: f"scan_{name}" for path, name in cohort.written.items()})
    renamed = renamed.keep(cohort.table.patient != cohort.table.patient[0], "One patient left.")
    first, second = audit(a, cohort, cross_fit=False), audit(b, renamed, shareable=True, seed=1)
    assert not (b / "image_records.csv").exists()

    assert main(["compare", str(a), str(b), "--out-dir", str(tmp_path / "out"), "--shareable"]) == 0
    said, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    for words in [
        "only partly overlap",
        "seed",
        "cross fitted",
        "Is age a shortcut?",
        "Unfairness by age",
        "Synthetic",
    ]:
        assert words in said and words in page
    assert not [path for path in (tmp_path / "out").rglob("*.*") if path.is_file() and "secret" in path.read_text()]
    both = first.predictions.query("split == 'test'").assign(image=lambda rows: "scan_" + rows.image)
    both = both.merge(second.predictions, on=["image", "label"])
    auc = pd.read_csv(tmp_path / "out/differences.csv", index_col="measure").loc["AUC"]
    expected = [roc_auc_score(both.label == "1", both[name]) for name in ("score_x", "score_y")]
    assert [auc.a, auc.b] == pytest.approx(expected) and auc.low < expected[1] - expected[0] < auc.high

    shutil.rmtree(tmp_path / "secret_b.private")  # only the pseudonyms are left
    assert ms.compare_runs(a, b).summary["paired_images"] == 0
    with pytest.raises(ms.InputError, match="changed after its run"):
        pd.read_csv(a / "predictions.csv").sort_values("score").to_csv(a / "predictions.csv", index=False)
        ms.compare_runs(a, b)


def test_a_released_folder_is_paired_only_with_the_same_data(tmp_path):
    old, other = STORED / "results_1_audit", shutil.copytree(STORED / "results_1_audit", tmp_path / "other")
    assert "same predictions" in repr(ms.compare_runs(old, other))
    rows = pd.read_csv(other / "predictions.csv")
    rows.assign(score=np.random.default_rng(0).random(len(rows))).to_csv(other / "predictions.csv", index=False)
    comparison = ms.compare_runs(old, other)
    auc = comparison.differences.set_index("measure").loc["AUC"]
    assert auc.a == pytest.approx(pd.read_csv(old / "groups.csv").auc[0]) and auc.patients == 60 and auc.high < 0
    assert "A has the higher AUC" in repr(comparison) and "jackknife" in str(comparison.sections[-1])

    summary = json.loads((other / "summary.json").read_text())
    summary["provenance"]["data_hash"] = "another"
    (other / "summary.json").write_text(json.dumps(summary))
    assert ms.compare_runs(old, other).differences.empty and "--same-images" in repr(ms.compare_runs(old, other))
    assert ms.compare_runs(old, other, same_images=True).differences.equals(comparison.differences)
    rows.assign(label=rows.label[::-1].to_numpy()).to_csv(other / "predictions.csv", index=False)
    assert "labels differ" in ms.compare_runs(old, other, same_images=True).summary["pairing"]


def test_many_classes_and_a_fairness_report(tmp_path):
    rng, names = np.random.default_rng(0), np.array(["=cyst", "<b>", "NA mass"])
    label, site = np.arange(300) % 3, pd.Series(np.arange(300) // 150, name="site")
    for name, skill in {"weak": 0.3, "strong": 3}.items():
        scores = pd.DataFrame(skill * np.eye(3)[label] + rng.normal(size=(300, 3)), columns=names)
        ms.audit_scores(scores, names[label], site).save(tmp_path / name)
    comparison = ms.compare_runs(tmp_path / "weak", tmp_path / "strong", same_images=True)
    assert set(comparison.differences.query("low > 0").measure) == {"Accuracy", *(f"AUC of {name}" for name in names)}
    assert "AUC of &lt;b&gt;" in comparison.to_html() and "AUC of <b>" not in comparison.to_html()

    ms.fairness_report(rng.random(300), label == 0, site.to_frame()).save(tmp_path / "fairness")
    comparison = ms.compare_runs(tmp_path / "weak", tmp_path / "fairness", same_images=True)
    assert "B holds no prediction" in repr(comparison) and "Do errors depend on site?" in comparison.to_html()


def test_the_command_refuses_a_wrong_folder_before_it_imports_torch():
    code = "import sys; sys.modules['torch'] = None; from medmicn_short.api.cli import main; main(sys.argv[1:])"
    folders = [STORED / "results_1_audit", STORED / "model_1_fused_full"]
    done = subprocess.run([sys.executable, "-c", code, "compare", *folders], capture_output=True, text=True)
    assert done.returncode == 2 and "holds a model, and no results" in done.stderr
