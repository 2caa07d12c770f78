PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
PAPERMILL := MALLOC_ARENA_MAX=1 $(BIN)/papermill --log-output --no-progress-bar
# Most of the time goes into compiling, which uses one core. Each process needs up to 8 GB.
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal
QUICK := docs tests/notebook tests/files tests/releases/test_surface.py tests/speech/model/test_ctc.py \
	$(patsubst %,tests/test_%.py,batching docs layout outputs parameters submissions)
OLDEST_KERAS := TPU_NOTEBOOKS_OLDEST_KERAS=1 PYTHONPATH=$(CURDIR)/.venv/oldest-keras

.PHONY: demo test test-quick lint test-oldest-keras test-slow test-hosted test-kills tpu-report notebooks reference quality recipes alignment whisper bench benchmarks

demo: .venv/.installed  ## Make speech records from the samples, and fine-tune on them.
	mkdir -p outputs
	$(PAPERMILL) notebooks/01_speech_records.ipynb outputs/01_speech_records.ipynb
	$(PAPERMILL) notebooks/02_wav2vec2_ctc.ipynb outputs/02_wav2vec2_ctc.ipynb \
		-p TRAIN_DATA outputs/01_speech_records

test: lint test-oldest-keras  ## Every check. The model tests run a second time, on TensorFlow.
	$(PYTEST) -m "not slow"
	$(PYTEST) --backend tensorflow -m "both_backends and not slow"

test-quick: .venv/.test-tools  ## The checks that download nothing and run no notebook.
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pytest -q -m "not slow" $(QUICK)

test-oldest-keras: .venv/oldest-keras  ## Test our use of its private members, on both backends.
	$(OLDEST_KERAS) $(PYTEST) tests/models/test_keras_internals.py
	$(OLDEST_KERAS) $(PYTEST) tests/models/test_keras_internals.py --backend tensorflow -m both_backends

test-slow: .venv/.test-tools  ## The larger forms of a few tests, which would take CI past its time.
	$(PYTEST) -m "slow and not both_backends"
	$(PYTEST) --backend tensorflow -m "both_backends and slow"

lint: .venv/.test-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

notebooks: .venv/.installed  ## Refresh the committed outputs from the default runs.
	$(BIN)/python scripts/refresh_notebooks.py $(ONLY)

reference:  ## Write docs/reference.md from the docstrings.
	$(PYTHON) scripts/write_reference.py

test-hosted: .venv/.installed  ## Run every notebook with Kaggle's and Colab's package versions.
	$(BIN)/python -m benchmarks.hosted $(ONLY)

test-kills: .venv/.installed  ## Kill the five training notebooks 65 times, and lose nothing.
	$(BIN)/python -m benchmarks.kills $(ONLY)

tpu-report: .venv/.test-tools  ## Lower the full runs for a TPU. With libtpu, compile them too.
	$(BIN)/python -m benchmarks.tpu_report $(ONLY)

quality: .venv/.installed  ## Train on real data, and compare the scores with the targets.
	$(BIN)/python -m benchmarks.quality $(ONLY)

recipes: .venv/.installed  ## Measure each step of the speech and Lyft recipes on real data.
	$(BIN)/python -m benchmarks.recipes $(ONLY)

alignment: .venv/.installed  ## Measure forced alignment on real speech.
	$(BIN)/python -m benchmarks.alignment $(ONLY)

whisper: .venv/.test-tools  ## Measure Whisper on real speech, beside transformers.
	$(BIN)/python -m benchmarks.whisper $(ONLY)

bench: .venv/.test-tools $(if $(wildcard /dev/nvidia[0-9]*),.venv/.gpu-tools)  ## Measure us beside the peers and a TPU's demand, into outputs/bench.json.
	$(BIN)/python -m benchmarks.bench $(ONLY)

benchmarks: .venv/.installed  ## Measure how our own pipelines' time and memory grow with the data.
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.text_memory
	$(BIN)/python -m benchmarks.raster_speed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

# PyTorch is the tests' independent reference. Its +cpu build is used wherever pip can
# see one; on macOS and Windows the plain build is the CPU build.
.venv/.test-tools: .venv/.installed
	$(BIN)/pip install --quiet "$(TORCH)+cpu" 2>/dev/null || $(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet -e ".[cpu,datasets,test]"
	touch $@

.venv/.gpu-tools: .venv/.test-tools
	$(BIN)/pip uninstall --quiet --yes torch
	$(BIN)/pip install --quiet "$(TORCH)" "jax[cuda13]==$$($(BIN)/pip show jax | sed -n 's/^Version: //p')"
	touch $@

.venv/oldest-keras: .venv/.test-tools
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ \
		"keras==$$(sed -n 's/.*"keras>=\([0-9.]*\).*/\1/p' pyproject.toml)"
	touch $@
