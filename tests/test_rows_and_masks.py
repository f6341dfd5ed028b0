"""Every row is the right row, of the right patient, and its mask lies where it was drawn."""

import numpy as np
import pandas as pd
import pydicom
import pytest
import tifffile
from PIL import Image

import medmicn_short as ms
from medmicn_short.api.cli import main
from medmicn_short.api.jobs import Job
from medmicn_short.api.sources import cohort_for
from medmicn_short.data.extra_tables import read_score_table
from medmicn_short.scan.candidates import describe_file, pack_description, unpack_descriptions

ROWS = np.arange(120)
PERSON, WARD = ROWS // 4, ROWS % 15
TABLE = pd.DataFrame({"image": [f"{row}.png" for row in ROWS], "label": PERSON % 2, "age": 25 + 2 * PERSON})
FINDING = np.zeros((48, 96), "uint8")
FINDING[6:18, 48:72] = 1
PLACE = (0.5, 0.125, 0.75, 0.375)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for row, name in enumerate(TABLE.image):
        Image.fromarray(np.eye(48, 96, dtype="uint8") * (100 + row)).save(folder / name)
    return folder


@pytest.fixture
def load(images):
    return lambda table, **options: ms.Cohort.from_table(table, root=images, **options)


def test_numbered_classes_are_in_the_order_of_their_numbers(load):
    assert load(TABLE.assign(label=ROWS % 11)).classes == tuple(map(str, range(11)))


def test_a_site_in_the_middle_of_the_codes_is_found():
    rows = np.arange(1400)
    site, ill = rows % 7 + 1, rows % 2 == 0
    report = ms.fairness_report(np.where(ill & (site != 4), 0.9, 0.1) + rows / 1e5, ill, {"site": site})
    assert report.groups.group.tolist() == ["all", *"1234567"] and report.summary["site"]["unfair"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("hospital_number", 4100 + 37 * PERSON),
        ("Chart No.", PERSON),
        ("x", [f"RX{900 + 13 * person}" for person in PERSON]),
        ("who", PERSON),
        ("hospital_id", 10_000 + PERSON),
        ("kennung", 7_000_000 + 991 * PERSON),
    ],
)
def test_a_column_like_the_patient_needs_an_answer(name, values, load):
    table = TABLE.assign(**{name: values})
    for attributes in ([], [name]):
        with pytest.raises(ms.InputError, match=f"'{name}' looks like the patient"):
            load(table, attributes=attributes)
    it_is, it_is_not = load(table, patient=name), load(table, patient="image")
    assert (it_is.table.patient.nunique(), it_is_not.table.patient.nunique()) == (30, 120)
    assert name not in [*it_is.other_columns, *it_is_not.other_columns]
    assert name not in load(table.assign(patient=PERSON)).other_columns


def test_sites_devices_ages_and_dates_are_not_patients(load):
    ordinary = {
        "hospital_id": 10_000 + WARD,
        "site": [f"S{person:03}" for person in PERSON],
        "DeviceSerialNumber": 880_000 + WARD,
        "taken": 20200101 + PERSON % 28,
        "seen": pd.Timestamp("2021-03-01") + pd.to_timedelta(PERSON, "D"),
        "weight of patient": 50 + WARD,
        "weight": 50 + PERSON,
        "x": WARD,
    }
    assert list(load(TABLE.assign(**ordinary)).other_columns) == ["age", *ordinary]


def test_scores_need_the_answer_too(tmp_path, capsys):
    table = TABLE.drop(columns="image").assign(score=ROWS / 120, hospital_number=4100 + PERSON)
    table.to_csv(path := tmp_path / "scores.csv", index=False)
    given = ["-p", "table", str(path), "-p", "attributes", "age", "-p", "out_dir", str(tmp_path / "out")]
    with pytest.raises(SystemExit):
        main(["run", "fairness_report", str(tmp_path / "out.ipynb"), *given])
    assert "looks like the patient" in capsys.readouterr().err
    for answer, patients in [("hospital_number", 30), ("image", 120)]:
        assert read_score_table(path, "score", "label", ["age"], patient=answer)[0].table.patient.nunique() == patients
    with pytest.raises(ms.InputError, match="looks like the patient"):
        ms.fairness_report(table.score, table.label, table[["hospital_number"]])


def test_leading_zeros_do_not_part_a_patient(load, images):
    table = TABLE.assign(patient=[f"{person:0{row % 4}}" for row, person in enumerate(PERSON)])
    assert load(table).table.split.groupby(PERSON).nunique().max() == 1
    TABLE[116:].assign(patient="007").to_csv(images / "second.csv")
    with pytest.raises(ms.InputError, match="Patient 007 is in"):
        ms.with_test_table(load(TABLE.assign(patient=PERSON)[:116]), images / "second.csv")


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("skin <= 2", [1, 2]),
        ("skin > 3", [4, 5]),
        ("skin != ''", [1, 2, 4, 5]),
        ("skin != -1", [1, 2, 3, 4, 5]),
        ("smoker == 'yes'", [0, 3]),
        ("treated == 'yes'", [1]),
    ],
)
def test_a_filter_reads_cells_as_the_cohort_does(where, kept, load):
    columns = {"skin": [-1, 1, 2, 999, 4, 6], "smoker": ["Y", "N", "", "Y", "N", "N"], "treated": ["", "Y", *[""] * 4]}
    table = TABLE[:12].assign(label=ROWS[:12] // 6, **{name: cells * 2 for name, cells in columns.items()})
    assert load(table, where=where).names().tolist() == TABLE.image[[*kept, *(row + 6 for row in kept)]].tolist()


def test_a_filter_reads_dates_that_are_clear(load):
    days = pd.date_range("2020-03-01", periods=len(TABLE))
    for form in ("%Y-%m-%d %H:%M", "%d.%m.%Y", "%m/%d/%Y", "%Y%m%d"):
        assert len(load(TABLE.assign(seen=days.strftime(form)), where="seen < '2020-04-01'")) == 31
    with pytest.raises(ms.InputError, match="day or the month"):
        load(TABLE.assign(seen="01/02/2020"), where="seen < '2020-04-01'")


@pytest.mark.parametrize(("where", "count"), [("skin_tone <= 2", 60), ("skin_tone != -1", 90)])
def test_a_filter_on_a_named_data_set_leaves_out_the_unknown(where, count, images):
    kinds = dict.fromkeys(["label", "nine_partition_label", "three_partition_label"], TABLE.label)
    kinds["three_partition_label"] = np.where(TABLE.label, "malignant", "benign")
    table = pd.DataFrame({"md5hash": ROWS, "fitzpatrick_scale": [-1, 1, 2, 6] * 30, **kinds})
    table.to_csv(images / "fitzpatrick17k.csv")
    cohort = cohort_for(Job(dataset="fitzpatrick17k", data_dir=str(images), where=where))
    assert len(cohort) == cohort.table.skin_tone.count() == count


def test_one_hot_columns_are_classes(load):
    table = TABLE[:6].assign(MEL=[1, 0, 0] * 2, NV=[0, 1, 0] * 2, BCC=[0, 0, 1] * 2)
    for label in (["MEL", "NV", "BCC"], "MEL, NV, BCC"):
        assert load(table, label=label).table.label.tolist() == ["MEL", "NV", "BCC"] * 2
    with pytest.raises(ms.InputError, match="Row 4, 7 does not have a 1"):
        load(table, label=["MEL", "NV"])


def test_identifiers_find_their_files_in_folders_below(tmp_path):
    for row, name in enumerate(["p1/s1/a.png", "p2/s7/b.png"]):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.linear_gradient("L").rotate(90 * row).save(tmp_path / name)
    table = pd.DataFrame({"image": ["a", "b"], "label": [0, 1]})
    assert ms.Cohort.from_table(table, root=tmp_path).table.image[1] == str(tmp_path.resolve() / "p2/s7/b.png")
    Image.linear_gradient("L").save(tmp_path / "p1/b.png")
    with pytest.raises(ms.InputError, match="'b' could be p1/b.png, p2/s7/b.png"):
        ms.Cohort.from_table(table, root=tmp_path)


def place(cohort, finding="label"):
    """The left, top, right and bottom of the first image's mask, as shares."""
    rows, columns = np.nonzero(cohort.masks(cohort.table.image[0])[finding])
    return pytest.approx(np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / 256, abs=0.015)


@pytest.fixture
def masked(load):
    def cohort(cell, column="roi", **others):
        return load(TABLE[:2].assign(label=[1, 0], **{column: [str(cell), ""]}, **others), mask=column)

    return cohort


def with_palette(indices, colours):
    (image := Image.fromarray(indices)).putpalette(colours)
    return image


NOISE = np.random.default_rng(0).integers(12, size=FINDING.shape, dtype="uint8")
MASKS = {
    "red overlay": Image.fromarray(np.uint8([255, 0, 0, 0]) + FINDING[..., None] * np.uint8([0, 0, 0, 90])),
    "black overlay": Image.fromarray(FINDING[..., None] * np.uint8([0, 255])),
    "black palette": with_palette(FINDING, [0] * 6),
    "white palette": with_palette(FINDING, [255, 255, 255, 200, 0, 0]),
    "sorted palette": with_palette(1 - FINDING, [255, 255, 255, 0, 0, 0]),
    "labels": Image.fromarray(FINDING * np.where(np.arange(96) < 52, 1, 255).astype("uint8")),
    "16 bits": Image.fromarray(FINDING.astype("uint16")),
    "once a JPEG": Image.fromarray(np.where(FINDING, 255 - NOISE, NOISE)),
    "smaller": Image.fromarray(FINDING[::2, ::2].copy()),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_what_its_file_stores(kind, masked, tmp_path):
    MASKS[kind].save(tmp_path / "mask.png")
    assert place(masked(tmp_path / "mask.png")) == PLACE


def test_a_tiff_of_booleans(masked, tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", FINDING > 0)
    assert place(masked(tmp_path / "mask.tif")) == PLACE


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (FINDING[:, 24:72], "another shape"),
        (1 - FINDING, "nearly all"),
        (np.random.default_rng(0).integers(256, size=(48, 96), dtype="uint8"), "a picture"),
    ],
)
def test_what_is_no_mask_is_refused(pixels, message, masked, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    with pytest.raises(ms.InputError, match=message):
        masked(tmp_path / "mask.png")


def test_empty_masks_are_counted(masked, tmp_path):
    Image.fromarray(0 * FINDING).save(tmp_path / "mask.png")
    assert "1 mask in roi is empty." in masked(tmp_path / "mask.png").notes


def run_lengths(order, relative):
    edges = np.flatnonzero(np.diff(FINDING.ravel(order), prepend=0))
    numbers = np.diff(edges, prepend=0)
    numbers[::2] = numbers[::2] if relative else edges[::2] + 1
    return " ".join(map(str, numbers))


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("ymin_xmin_ymax_xmax", "6 48 18 72"),
        ("ROI_coords", "((6, 48, 18, 72),)"),
        ("x1_x2_y1_y2", "48 72 6 18"),
        ("top left height width", "6 48 12 24"),
        ("box_cxcywh", "60 12 24 12"),
        ("EncodedPixels", run_lengths("F", relative=True)),
        ("rle", run_lengths("F", relative=False)),
        ("segmentation", run_lengths("C", relative=False)),
    ],
    ids=lambda value: value[:20],
)
def test_a_region_in_a_cell(column, cell, masked):
    assert place(masked(cell, column)) == PLACE


def test_a_heading_that_was_cut_at_its_commas(load, tmp_path):
    (tmp_path / "boxes.csv").write_text("image,label,Bbox [x,y,w,h],,,\n0.png,1,48,6,24,12\n1.png,0,,,,\n")
    for mask in ("Bbox [x,y,w,h]", ["Bbox [x", "y", "w", "h]"]):
        assert place(load(tmp_path / "boxes.csv", mask=mask)) == PLACE


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_a_region_turns_with_its_photo(orientation, masked, tmp_path):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(255 * FINDING).save(photo := tmp_path / "photo.png", exif=exif)
    lesion = ms.read_image(photo)[0].numpy() > 0.5
    Image.fromarray(FINDING).save(tmp_path / "stored.png")
    Image.fromarray(lesion).save(tmp_path / "upright.png")
    cells = [tmp_path / "stored.png", photo, "48 6 24 12", run_lengths("F", relative=False)]
    rows, columns = np.nonzero(lesion)
    expected = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / np.tile(lesion.shape[::-1], 2)
    for cell in [*cells, tmp_path / "upright.png"] if orientation > 4 else cells:
        assert place(masked(cell, image=[str(photo), "1.png"])) == expected


def test_each_finding_has_only_its_own_boxes(load):
    rows = [["0.png", 1, "Mass", 1, "48 6 24 12"], ["0.png", 0, "Heart", 0, "0 24 48 24"], ["1.png", 0, "Clear", 0, ""]]
    table = pd.DataFrame(rows, columns=["image", "label", "kind", "small", "box"])
    cohort = load(table, concepts=["kind", "small"], mask="box; kind=box; small=box")
    assert [place(cohort, name) for name in ("label", "kind: Mass", "small")] == [PLACE] * 3
    assert place(cohort, "kind: Heart") == (0, 0.5, 0.5, 1) and "kind: Clear" not in cohort.masks(cohort.table.image[0])


def test_a_header_is_described_whole(tmp_path):
    data, group, measures = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    data.set_pixel_data(FINDING, "MONOCHROME2", 8)
    measures.PixelSpacing, group.PixelMeasuresSequence = [0.5, 0.5], [measures]
    data.SharedFunctionalGroupsSequence, data.Laterality = [group], "L"
    data.SOPClassUID, rows = pydicom.uid.SecondaryCaptureImageStorage, []
    for version in ("7.1", "7.2"):
        data.SoftwareVersions = ["A long name that every one of these files shares", version]
        data.save_as(tmp_path / "scan.dcm", enforce_file_format=True)
        rows.append(pack_description(describe_file(tmp_path / "scan.dcm")))
    table = unpack_descriptions(np.stack(rows))
    assert (table.software.nunique(), table["pixel spacing"][0], table.laterality[0]) == (2, 0.5, "L")


@pytest.mark.parametrize(
    ("name", "read", "message"), [("a.jpg", ms.read_image, "HEIC.*convert"), ("a.npz", ms.Cohort.from_table, "arrays")]
)
def test_a_format_that_we_do_not_read_is_named(name, read, message, tmp_path):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic".ljust(64))
    with pytest.raises(ms.InputError, match=message):
        read(tmp_path / name)
