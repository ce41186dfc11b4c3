PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
AS_AVX2 := ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2

.PHONY: demo test lint benchmark serving-test

demo: .venv/demo.installed
	$(BIN)/muda train --config quickstart_plus

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A CPU with AVX-512 is timed a second time, held to AVX2.
benchmark: .venv/benchmark.installed
	$(BIN)/python benchmarks/step.py
	if grep -qs avx512f /proc/cpuinfo; then $(AS_AVX2) $(BIN)/python benchmarks/step.py; fi

# Runs RUN's export on IMAGE with TF Serving's loader, without importing this library.
serving-test: .venv/dev.installed
	$(BIN)/python tests/serve_without_keras.py "$(RUN)/export/1" "$(IMAGE)"

# Installs the package with the extra of that name.
.venv/%.installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
