"""Programs and notebooks that were written against release 47b923e.

`released/names.txt` lists what each module of that release offered. `=` marks an argument with a default, and a line of
several names lists what the module imported from its neighbours. The notebooks beside it are that release's own.
"""

import csv
import inspect
import re
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import medmicn_short as ms

RELEASED = Path(__file__).with_name("released")
LINES = [line.split(":") for line in (RELEASED / "names.txt").read_text().splitlines()]
TABLE = list(csv.DictReader((Path(ms.__file__).parent / "compat" / "released.csv").read_text().splitlines()))
RENAMED = {row["released"]: dict(pair.split("=") for pair in row["renamed"].split()) for row in TABLE}


def check_arguments(function, released, renamed):
    signature = inspect.signature(function)
    if next(iter(signature.parameters), None) == "self":
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    names = [renamed.get(name, name) for name in re.findall(r"\w+", released)]
    positional = names[: len(re.findall(r"\w+", released.partition("*")[0]))]
    required = [renamed.get(name, name) for name in re.findall(r"\w+\b(?!=)", released)]
    unnamed = released.partition("/")[0].count(",") if "/" in released else 0
    for given in (names, required):
        signature.bind(*given[:unnamed], **dict.fromkeys(given[unnamed:]))
    assert list(signature.bind_partial(*positional).arguments) == positional


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("module", sorted({module for module, _ in LINES}))
def test_a_released_module_offers_its_names_with_their_arguments(module):
    imported = import_module(f"medmicn_short.{module}")
    for line in [line for home, line in LINES if home == module]:
        names, is_called, arguments = line.partition("(")
        for name in names.split():
            top, _, member = name.partition(".")
            thing, renamed = getattr(imported, top), RENAMED.get(f"{module}.{top}", {})
            if member:
                assert hasattr(thing, member) or member in inspect.signature(thing).parameters, line
                thing = getattr(thing, renamed.get(member, member), None)
            if is_called:
                try:
                    check_arguments(thing, arguments, renamed)
                except (TypeError, AssertionError) as error:
                    pytest.fail(f"{module}.{line} is now {inspect.signature(thing)}: {error}")


def test_each_name_that_moved_warns_and_says_where_it_went():
    for row in TABLE:
        (old, old_name), (new, new_name) = (f"medmicn_short.{row[key]}".rsplit(".", 1) for key in ("released", "now"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module = import_module(old)
            assert getattr(module, old_name) is getattr(import_module(new), new_name), row
        if old_name not in vars(module):
            assert caught[-1].category is DeprecationWarning and caught[-1].filename == __file__, row
            assert row["now"] in str(caught[-1].message)


def test_old_keywords_and_attributes_give_the_same_result():
    with pytest.warns(DeprecationWarning):
        from medmicn_short.data.attribute import Attribute
        from medmicn_short.short.cases import Cases
        from medmicn_short.short.folds import cross_fitted
        from medmicn_short.short.subgroups import Scored

        ill = np.arange(90) % 2 == 0
        cases = Cases(ill, Attribute("age", np.arange(90.0)), np.arange(90), np.tile(["train", "val", "test"], 30))
        np.testing.assert_array_equal(cross_fitted(cases=cases, seed=0).fold, cross_fitted(cases, 0).fold)
        assert Scored(scores=ill, calls=ill, positive=ill, patient=ill, attributes={}, continuous={}).calls is ill


def test_a_star_import_brings_the_released_names():
    names = {}
    with pytest.warns(DeprecationWarning):
        exec("from medmicn_short.core.errors import *; from medmicn_short.short.calls import *", names)
    assert {"InputError", "listing", "calls_of", "mean_auc"} <= set(names)


SMALL = {"patients": 150, "image_size": 32}
COPIES = {
    "short_sweep": {"n_scales": 3, "n_seeds": 1, "cross_fit": False},
    "train_micn": {"depth": "head", "epochs": 1},
    "label_concepts": {"n_examples": 5, "keep_flagged": True},
    "fairness_report": {},
    "tutorial": {"patients": 200},
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.usefixtures("brief_sweeps", "blank_figures")
def test_a_users_copy_of_a_released_notebook_runs_with_no_warning(name, run_cells, tmp_path, request):
    if name != "tutorial":  # which is not a report
        request.getfixturevalue("honest_steps")
    assert run_cells(name, RELEASED, **SMALL | COPIES[name]) and (tmp_path / "out" / "report.html").exists()
