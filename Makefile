# Each target installs what it needs into $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv

RUN := $(VENV)/bin/python
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
	VECLIB_MAXIMUM_THREADS=1
# Two workers within one file would both compile its kernels, and build its fixtures.
# The order of the files is that of tests/conftest.py.
PYTEST := -n 2 --dist loadfile --no-loadscope-reorder
test_files = $(foreach name,$(1),$(or \
	$(wildcard tests/test_$(name).py tests/*/test_$(name).py),$(error no test_$(name).py)))
KERNEL_TESTS := simd patches markov network_batched summary properties network_tracking \
	network_gradients network_kalman preprocessing online hmm_long clock bridging
# These run every kernel that uses SIMD vectors, and open models stored at one width.
SIMD_TESTS := simd patches markov hmm_long network_batched network_kalman summary storage \
	clock bridging

.PHONY: test test-bounds test-widths test-oldest test-install dist lint demo doc \
	accuracy benchmark
# The targets share one environment, and pip does not lock it.
.NOTPARALLEL:

test: $(VENV)/.installed-test
	$(ONE_THREAD) $(RUN) -m pytest $(PYTEST)

test-bounds: $(VENV)/.installed-test
	$(ONE_THREAD) NUMBA_BOUNDSCHECK=1 $(RUN) -m pytest \
		$(PYTEST) $(call test_files,$(KERNEL_TESTS))

# Any machine runs both widths. After `make test`, its own needs no compiling.
test-widths: $(VENV)/.installed-test
	for width in 8 16; do \
		$(ONE_THREAD) SKDIFFUSION_SIMD_WIDTH=$$width $(RUN) -m pytest $(PYTEST) \
			$(call test_files,$(SIMD_TESTS)) || exit 1; \
	done

test-oldest:
	$(PYTHON) -m venv --clear build/oldest
	build/oldest/bin/pip install --quiet uv
	build/oldest/bin/uv pip install --quiet --python build/oldest \
		--resolution lowest-direct --editable ".[test]"
	$(ONE_THREAD) build/oldest/bin/pytest $(PYTEST)

test-install: dist
	$(ONE_THREAD) .ci/test-install "$(abspath $(VENV))/bin/uv"

# The wheel is built from the sdist. A list of files from an earlier build would add to it.
dist: $(VENV)/bin/uv
	rm -rf dist skdiffusion.egg-info
	$(VENV)/bin/uv build --quiet --python $(RUN)
	$(RUN) .ci/check_dist.py dist

doc: $(VENV)/.installed-doc
	$(ONE_THREAD) $(RUN) -m sphinx --fail-on-warning --quiet doc build/html

lint: $(VENV)/.installed-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy -p skdiffusion

demo: $(VENV)/.installed-plot
	mkdir -p build
	$(RUN) examples/demo.py

# These two need DATA, the folder of the benchmark sets; see doc/accuracy.md.
# TABLES picks others, and OPTIONS go to each, as in TABLES=archives OPTIONS="--jobs 2".
accuracy: TABLES = archives large eight-sets ablation calibration five-a-class lost-frames
benchmark: TABLES = hmm-speed other-speed impute-speed kernels kalman-speed fisher-speed \
	live-speed regime-speed start-up two-cores default-two-cores growth default-growth dask
accuracy benchmark: $(VENV)/.installed-benchmark
	for table in $(TABLES); do \
		$(ONE_THREAD) $(RUN) benchmarks/run.py $$table $(DATA) $(OPTIONS) || exit 1; \
	done

# Only the default folder is emptied first: any other may hold things that are not ours.
$(VENV)/.created: pyproject.toml
	$(PYTHON) -m venv $(if $(filter .venv,$(VENV)),--clear) $(VENV)
	touch $@

$(VENV)/bin/uv: $(VENV)/.created
	$(RUN) -m pip install --quiet --disable-pip-version-check uv
	touch $@

# The stem is an extra of pyproject.toml.
$(VENV)/.installed-%: $(VENV)/.created
	$(RUN) -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
