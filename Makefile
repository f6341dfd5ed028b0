# Every target sets up .venv first, so each works on a fresh machine with Python 3.11 or later.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.installed
export PATH := $(BIN):$(PATH)
# pip compiles nothing below, so Python must keep what it compiles, or each import of torch takes five times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: scan report test notebooks pytest lint export docs installs

scan: $(READY)
	@$(BIN)/medmicn-short scan $(or $(ARGS),phantom)

report: $(READY)
	@$(BIN)/medmicn-short run short_sweep out.ipynb -p task effusion $(ARGS)

# Checks run side by side, a thread each: more threads than cores slows torch down.
notebooks pytest lint: export OMP_NUM_THREADS := 1
notebooks pytest lint: export TQDM_DISABLE := 1
# Python collects its garbage less often, and glibc keeps a freed tensor's memory for the next one.
notebooks pytest: export PYTHONPATH := $(CURDIR)/tests/startup$(if $(PYTHONPATH),:$(PYTHONPATH))
notebooks pytest: export MALLOC_MMAP_THRESHOLD_ := 33554432
notebooks pytest: export MALLOC_TRIM_THRESHOLD_ := 536870912

test: $(READY)
	$(MAKE) -j2 pytest lint notebooks

# What the examples display goes nowhere. Failures are written to standard error.
# The notebooks give way to pytest, so that they use the cores while it waits for a browser, a server or a lock.
notebooks: $(READY)
	nice -n 5 $(BIN)/nbdev_test >/dev/null && echo "Every notebook passes."

pytest: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# The last line exports a copy of the notebooks, and fails if the package differs from it.
lint: $(READY)
	$(BIN)/ruff check nbs tests tools
	$(BIN)/ruff format --check nbs tests tools
	$(BIN)/mypy
	$(BIN)/python tools/parameters.py --check
	$(BIN)/python tools/contents.py --check
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs pyproject.toml "$$copy" \
		&& (cd "$$copy" && $(BIN)/nbdev-export) \
		&& diff -r -x __pycache__ -x py.typed -x concept_sets -x templates "$$copy/medmicn_short" medmicn_short

# The last commit, from a wheel and from a git URL: each in a new environment and an empty folder. About 10 minutes.
installs:
	top=$$(mktemp -d) && trap 'rm -rf "$$top"' EXIT && cd "$$top" && $(PYTHON) -m venv builder \
		&& builder/bin/pip wheel --quiet --no-deps "git+file://$(CURDIR)" \
		&& for source in "$$top"/*.whl "git+file://$(CURDIR)"; do \
			mkdir empty && $(PYTHON) -m venv env && env/bin/pip install --quiet --no-compile "$$source" \
			&& (cd empty && PATH="$$top/env/bin:/usr/bin:/bin" && medmicn-short notebooks copies \
				&& medmicn-short run short_sweep out.ipynb -p task effusion --html $(ARGS) && grep '"verdict"' results/*/summary.json) \
			&& rm -rf env empty || exit 1; \
		done

# Reports and benchmarks may have run on patients' data, so their outputs are cleared. nbconvert does that, because
# `nbdev-clean --clear-all` would also remove papermill's parameters tag.
export: $(READY)
	$(BIN)/ruff format nbs tests tools
	$(BIN)/jupyter nbconvert --log-level WARN --clear-output $(filter-out nbs/index.ipynb,$(wildcard nbs/*.ipynb)) nbs/benchmarks/*.ipynb
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python tools/parameters.py
	$(BIN)/python tools/contents.py

# The site needs Quarto, which is not a Python package. If it is not on the PATH, micromamba or conda puts it in .quarto-env.
CONDA := $(shell command -v quarto >/dev/null || command -v micromamba || command -v conda)
docs: $(READY) $(if $(CONDA),.quarto-env/bin/quarto)
	$(if $(CONDA),$(CONDA) run --prefix "$(CURDIR)/.quarto-env" )$(BIN)/python tools/build_site.py

.quarto-env/bin/quarto:
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.quarto-env" --channel conda-forge quarto

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@
