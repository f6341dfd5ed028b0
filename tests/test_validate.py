"""`ms.validate`, its command and its report: the right rows, classes and outputs, at every site."""

import hashlib
import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import timm
import torch
from PIL import Image
from scipy.special import expit, logit
from sklearn import metrics

import medmicn_short as ms
from medmicn_short.api.cli import main

NAMES = ["Edema", *(f"Other {number}" for number in range(12)), "Effusion"]
QUICK = {"scan": False, "stress": False}
BOTH = {"task": "effusion,edema", "threshold": 0.5, "output_names": NAMES}


def write_site(folder, seed, count=60, gain=1.0, bits=8):
    """Effusion brightens the left of a picture, and edema the right. A patient has two pictures."""
    folder.mkdir(exist_ok=True)
    rng, patient = np.random.default_rng(seed), np.arange(count) // 2
    table = pd.DataFrame({"image": [f"{row}.png" for row in range(count)], "patient": patient})
    table = table.assign(effusion=patient % 2, edema=patient // 2 % 2, age=rng.integers(20, 90, count)[patient])
    for row in table.itertuples():
        sides = 90 + 40 * np.array([row.effusion, row.edema]) + rng.normal(0, 7, 2)
        pixels = gain * (sides.repeat(16) + rng.normal(0, 3, (32, 32))) * 2 ** (bits - 8)
        Image.fromarray(pixels.astype("uint8" if bits == 8 else "uint16")).save(folder / row.image)
    return table.assign(image=[str(folder / name) for name in table.image])


class Reader:
    """A black box with 14 outputs, which counts the pictures that it is given."""

    seen = 0

    def __call__(self, pictures):
        self.seen += len(pictures)
        left, right = np.array([np.asarray(one, float).reshape(32, 2, -1).mean((0, 2)) for one in pictures]).T
        return np.c_[right - 110, np.zeros((len(pictures), 12)) - 30, left - 110] / 10


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return {"A": write_site(folder / "A", 0), "B": write_site(folder / "B", 1, gain=0.7)}


def scores(seed, count=400, skill=2.0):
    rng = np.random.default_rng(seed)
    patient = np.arange(count) // 2
    ill = rng.random(count)[patient] < 0.35
    score = expit(skill * (ill - 0.5) - 0.5 + rng.normal(size=count))
    return pd.DataFrame({"patient": patient, "label": 1 * ill, "score": score})


def assert_equals_the_libraries(row, ill, score):
    said, odds = score >= row.threshold, row.threshold / (1 - row.threshold)
    (_, false_alarms), (_, found) = metrics.confusion_matrix(ill, said)
    expected = {
        "images": len(ill),
        "auc": metrics.roc_auc_score(ill, score),
        "sensitivity": metrics.recall_score(ill, said),
        "specificity": metrics.recall_score(~ill, ~said),
        "ppv": metrics.precision_score(ill, said),
        "npv": metrics.precision_score(~ill, ~said),
        "calibration": sm.OLS(ill - score, np.ones(len(ill))).fit().params[0],
        "calibration_slope": sm.Logit(ill, sm.add_constant(logit(score))).fit(disp=0).params[1],
        "net_benefit": (found - odds * false_alarms) / len(ill),
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-4)


def test_every_row_counts_and_every_figure_is_the_libraries():
    first, second = scores(0), scores(1, skill=0.5)
    first["split"] = np.array(["train", "val", "test"])[first.patient % 3]
    worded = second.assign(label=second.label.map({0: "Benign", 1: "Malignant"})).rename(columns=str.upper)
    result = ms.validate(None, {"A": first, "B": worded}, threshold=0.3)
    for (_, row), table in zip(result.performance.iterrows(), (first, second), strict=True):
        assert_equals_the_libraries(row, table.label.to_numpy(bool), table.score.to_numpy())
    assert result.pooled.patients[0] == 400 and result.pooled.worst_site[0] == "B"
    assert "marked for training" in result.cautions[0] and result.verdict == "no criteria"
    held_out = ms.validate(None, {"A": first}, threshold=0.3, held_out="split")
    assert held_out.performance.images[0] == (first.split == "test").sum() and not held_out.cautions


def test_a_melanoma_model_of_two_clinics_at_the_other_two(shared):
    cohort = ms.load_cohort("ham10000", shared / "data/ham10000")
    table = cohort.table.sample(frac=1, random_state=0).groupby(["source", "label"]).head(50).reset_index(drop=True)

    def colours(pictures):
        return torch.tensor(np.array([one.resize((4, 4)) for one in pictures])).flatten(1) / 64 - 2

    x, ill = colours(map(Image.open, table.image)), (table.label == "melanoma").to_numpy()
    train, model = table.source.isin(["vidir_modern", "vidir_molemax"]).to_numpy(), torch.nn.Linear(48, 1)
    optimiser, truth = torch.optim.SGD(model.parameters(), 0.05), torch.tensor(1.0 * ill[train, None]).float()
    for _ in range(200):
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(x[train]), truth).backward()
        optimiser.step()
    sites = dict(list(table[~train].groupby("source")))
    result = ms.validate(lambda some: model(colours(some)), sites, task="melanoma", threshold=0.3, **QUICK)
    score = model(x).detach().double().sigmoid()[:, 0].numpy()
    for _, row in result.performance.iterrows():
        assert_equals_the_libraries(row, ill[sites[row.site].index], score[sites[row.site].index])
    assert result.performance.site[result.performance.auc.idxmin()] in str(result)


def test_what_a_site_lacks_is_said_and_never_met():
    whole = scores(0, skill=5).rename(columns={"label": "effusion", "score": "score_effusion"})
    whole = whole.assign(edema=whole.effusion, score_edema=whole.score_effusion, sex=["M", "M", "F", "F"] * 100)
    gappy = whole.assign(
        edema=whole.edema.mask(whole.index < 30, -1).mask(whole.index < 10), sex=["male", "female"] * 200
    )
    well = whole[whole.effusion == 0].drop(columns=["edema", "score_edema", "sex"])
    sites, criteria = {"A": whole, "B": gappy, "C": well}, {"at_least": {"auc": 0.8}}
    result = ms.validate(None, sites, task="effusion,edema", threshold="edema=0.2,effusion=0.4", criteria=criteria)
    assert result.performance.images.tolist() == [400, 400, 400, 370, len(well), 0]
    assert result.performance.threshold.tolist() == [0.4, 0.2] * 3
    assert result.criteria.groupby("site").status.agg(set).tolist() == [{"met"}, {"met"}, {"not shown"}]
    assert result.verdict == "not shown" and result.sites.lacks.tolist() == ["", "", "edema, sex"]
    assert result.groups.query("attribute == 'sex'").group.nunique() == 2
    assert len(result.cautions) == 2 and all(caution in str(result) for caution in result.cautions)


@pytest.mark.parametrize("pool", ["mean", "max"])
def test_the_images_of_a_case_are_pooled(pool):
    table = scores(0).assign(study=1, view=["PA", "lateral"] * 200)
    cases = table.groupby("patient").agg({"label": "first", "score": pool})
    row = ms.validate(None, {"A": table, "B": table}, threshold=0.4, case="study", pool=pool).performance.iloc[1]
    assert (row.images, row.cases) == (400, 200)
    assert row.auc == pytest.approx(metrics.roc_auc_score(cases.label, cases.score))
    assert row.sensitivity == pytest.approx(metrics.recall_score(cases.label, cases.score >= 0.4))


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({}, {"threshold": None}, "never tuned"),
        ({}, {"threshold": 30}, "from 0 to 1"),
        ({}, {"threshold": [0.3, 0.4]}, "one for each of label"),
        ({}, {"threshold": {"edema": 0.3}}, "Unknown finding"),
        ({}, {"prevalence": 5}, "between 0 and 1"),
        ({}, {"mean": 0.5}, "Give the model too"),
        ({}, {"after_threshold": 0.5}, "second model"),
        ({"score": lambda table: logit(table.score)}, {}, "one scale"),
        ({"score": lambda table: table.score[1:]}, {}, "B: Column 'score', row 2"),
        ({"study": 1, "label": [0, 1] * 200}, {"case": "study"}, "B: .* one case disagree"),
    ],
)
def test_ambiguous_input_is_refused(change, options, words):
    with pytest.raises(ms.InputError, match=words):
        ms.validate(None, {"A": scores(0), "B": scores(1).assign(**change)}, **{"threshold": 0.3} | options)


def test_the_model_sees_each_image_once_and_each_site_has_its_own_scaling(pictures, tmp_path, few_patterns):
    deep = write_site(tmp_path / "deep", 2, bits=12), write_site(tmp_path / "deeper", 3, bits=16)
    sites = {"A": pictures["A"], "12 bits": deep[0], "16 bits": pd.concat([deep[1], deep[1][:5]])}
    result = ms.validate(model := Reader(), sites, **BOTH, stress=False)
    assert model.seen == 180 and result.ran == ("scan",) and result.duplicates.empty
    assert (result.performance.images == 60).all()
    assert (result.performance[["sensitivity", "specificity"]] > 0.85).all(axis=None)


def test_outputs_are_matched_by_name_or_refused(pictures):
    for options in [{"output_names": None}, {"output_names": ["Mass", *NAMES[1:]]}, {"output": 13}]:
        with pytest.raises(ms.InputError, match="output"):
            ms.validate(Reader(), pictures, **BOTH | QUICK | options)
    own = pictures["A"].assign(first=0.5, second=0.5)
    with pytest.raises(ms.InputError, match="could not reproduce"):
        ms.validate(Reader(), [own], **BOTH | QUICK, score="first,second")


def test_the_edits_serve_all_findings_and_a_look_explains_a_drop(pictures, few_patterns):
    edited = []

    def lit(picture):
        edited.append(picture)
        return Image.fromarray(np.asarray(picture) + np.repeat([60, 0], 16).astype("uint8")[:, None])

    result = ms.validate(Reader(), pictures, **BOTH, edits=[lit])
    assert len(edited) <= 120
    assert result.effects.set_index("task").matters.to_dict() == {"effusion": True, "edema": False}
    assert result.looks.query("measure == 'sensitivity'").explained.between(0.8, 1.2).tolist() == [True, True]
    assert result.differences.set_index("attribute").difference["brightness"] < -1
    assert result.audits.query("attribute == 'site' and kind == 'lean'").flagged.all()


def test_the_page_names_a_cause_and_not_all_that_goes_with_it(tmp_path, few_patterns):
    rng, site = np.random.default_rng(0), write_site(tmp_path, 0, count=240)
    for path in site.image:  # the model follows the exposure, and so do the contrast, the noise and the patterns
        exposed = np.asarray(Image.open(path)) * rng.uniform(0.6, 1.4) + rng.normal(0, rng.uniform(1, 4), (32, 32))
        Image.fromarray(exposed.clip(0, 255).astype("uint8")).save(path)
    result = ms.validate(Reader(), [site], **BOTH | {"task": "effusion"}, stress=False)
    flags = result.audits.query("kind == 'scan' and flagged")
    causes = flags.attribute[flags.attribute == flags.cause]
    assert set(flags.cause) == set(causes) and len(causes) < len(flags)
    named = repr(result).split("scores follow")[1].split(".")[0]
    assert all((name in causes.tolist()) == bool(re.search(rf"{name}\b", named)) for name in flags.attribute)


def test_cohorts_shared_images_and_a_second_model(pictures, tmp_path):
    cohort = ms.Cohort.from_table(pictures["A"], label="effusion")
    other = ms.Cohort.from_table(pd.concat([pictures["B"], pictures["A"][:4]]), label="effusion")

    def worse(some):
        return Reader()(some)[:, ::-1]

    result = ms.validate(Reader(), {"A": cohort, "B": other}, threshold=0.5, output_names=NAMES, after=worse, **QUICK)
    assert result.performance.images.tolist() == [60, 64] and result.recommendation == "harms"
    assert result.duplicates.identical.tolist() == [True] * 4 and "share 4 pictures" in result.cautions[0]
    result.save(tmp_path / "sent", shareable=True)
    assert not any(".png" in path.read_text() for path in (tmp_path / "sent").glob("*.csv"))


def test_a_correction_of_the_model_is_compared(tmp_path, brief_sweeps):
    head, table = torch.nn.Linear(2, 1), write_site(tmp_path, 0, count=160).assign(patient=range(160))
    head.load_state_dict({"weight": torch.tensor([[1.0, 0.8]]), "bias": torch.zeros(1)})
    pooled = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d((1, 2)), torch.nn.Flatten(), head)
    how = {"image_size": 32, "mean": 0.43, "std": 0.04, "activation": "sigmoid"}
    cohort = ms.Cohort.from_table(table, label="effusion", attributes=["edema"])
    correction = ms.audit_model(pooled, cohort, "edema", n_scales=3, n_seeds=1, **how).check.correction
    correction.save(path := tmp_path / "correction.json")
    result = ms.validate(pooled, {"A": cohort}, threshold=0.5, after=path, **how | QUICK)
    expected = metrics.roc_auc_score(table.effusion, ms.predict_corrected(path, pooled, table.image)["1"])
    assert result.changes.measure.tolist() == ["auc"] and result.changes["after"][0] == pytest.approx(expected)


def test_a_model_of_ours_brings_its_threshold_and_is_refused_its_own_patients(pictures):
    cohort = ms.Cohort.from_table(pictures["A"], label="effusion")
    model = ms.train_classifier(cohort, head="blackbox", depth="head", image_size=32, epochs=1)
    with pytest.raises(ms.InputError, match="A: The model was trained or validated on"):
        ms.validate(model, {"A": cohort}, **QUICK)
    own = ms.validate(model, {"A": cohort}, held_out="split", **QUICK)
    assert own.performance.images[0] == (cohort.table.split == "test").sum()
    new = pictures["B"].assign(patient=pictures["B"].patient + 100, split="train")
    result = ms.validate(model, {"B": new}, task="effusion", **QUICK)
    assert result.thresholds == {"effusion": model.threshold} and not result.cautions
    theirs = model.predict(new.image)["1"]
    assert result.performance.auc[0] == pytest.approx(metrics.roc_auc_score(new.effusion, theirs), abs=0.02)


def test_the_command_with_a_checkpoint(pictures, tmp_path, monkeypatch, blank_figures):
    monkeypatch.chdir(tmp_path)
    for name, table in zip(["internal", "hospital_b"], pictures.values(), strict=True):
        table[:12].to_csv(f"{name}.csv", index=False)
    weights = timm.create_model("resnet10t", num_classes=14).state_dict()
    torch.save({"state_dict": weights, "class_names": NAMES, "image_size": 32}, "best.pt")
    (tmp_path / "criteria.toml").write_text("[at_least]\nauc = 0.95\n")
    command = "validate internal.csv hospital_b.csv --checkpoint best.pt --backbone resnet10t --task effusion,edema"
    assert main(f"{command} --threshold 0.3 --criteria criteria.toml --edits ruler".split()) in (3, 4)
    summary = json.loads((tmp_path / "results/validate_model/summary.json").read_text())
    assert [row["site"] for row in summary["sites"]] == ["internal", "hospital_b"]
    for name, file in {"model": "best.pt", "criteria": "criteria.toml"}.items():
        assert summary["hashes"][name] == hashlib.sha256((tmp_path / file).read_bytes()).hexdigest()


def test_findings_that_are_named_in_a_column(tmp_path):
    table = scores(0)
    listed = pd.DataFrame({"Finding Labels": np.where(table.label, ["Edema", "Edema|Mass"] * 200, "No Finding")})
    listed.assign(score_edema=table.score).to_csv(tmp_path / "listed.csv")
    found = ms.validate(None, tmp_path / "listed.csv", task="edema", threshold=0.3).performance
    assert_equals_the_libraries(found.iloc[0], table.label.to_numpy(bool), table.score.to_numpy())


def test_the_exit_status_and_the_report(tmp_path, run_cells, blank_figures):
    for name, table in {
        "good": scores(0, skill=4),
        "bad": scores(1, skill=0),
        "few": scores(0, skill=4).groupby("label").head(2),
    }.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "criteria.toml").write_text("[at_least]\nauc = 0.8\n")
    options = "--threshold 0.3 --criteria criteria.toml"
    assert main(f"validate good.csv {options}".split()) == 0
    assert main(f"validate good.csv north=bad.csv few.csv {options}".split()) == 3
    assert main(f"run validate_model --tables good.csv,few.csv {options}".split()) == 4
    with pytest.raises(SystemExit, match="2"):
        main(f"validate good.csv absent.csv {options}".split())
    summary = run_cells("validate_model", tables="good.csv,north=bad.csv", threshold=0.3, criteria="criteria.toml")
    assert {row["site"]: row["status"] for row in summary["criteria"]} == {"good": "met", "north": "failed"}
