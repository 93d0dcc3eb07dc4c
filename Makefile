# Each target makes the environment that it needs, and keeps it between runs.
PYTHON ?= python3
CONDA ?= micromamba
NATIVE := pyproject.toml CMakeLists.txt $(wildcard csrc/*)
# The tests start many Pythons, each of which would compile gradgate again with no bytecode cache.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 .venv/bin/pytest -q -n 2 --dist loadfile

.PHONY: demo test quick lint test-main test-legacy test-oldest test-firefox docs stress bench gpu system-demo system-test system-firefox

demo: system-demo .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(ARGS)

# Making an environment, the linters and the reference each keep only one core busy.
test: system-test
	$(MAKE) -j 2 lint docs test-legacy
	$(MAKE) test-main

quick: lint
	$(PYTEST) -m "not slow" -k "not baseline and not ranks" \
	    tests/core tests/rules tests/project tests/frameworks/torch/update

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The reference, from the docstrings, into build/reference.
docs: .venv/ready
	.venv/bin/mkdocs build --strict --config-file docs/reference/mkdocs.yml

system-demo system-test system-firefox:
	@scripts/check-system $(@:system-%=%) $(PYTHON)

test-main: .venv/ready
	$(PYTEST) $(ARGS)

# MegEngine and MXNet have wheels for x86-64 Linux, and need Python 3.10.
PYTHON310 ?= $(shell scripts/find-python 3.10)
HAS_WHEELS := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))
ifneq ($(and $(HAS_WHEELS),$(PYTHON310)),)
LEGACY := .venv-legacy/ready
test-legacy: $(LEGACY)
	@# The log's page needs packages that this environment lacks.
	.venv-legacy/bin/pytest -q -n 2 --legacy --ignore tests/log
else
test-legacy:
	@echo "*** NOT TESTED: MegEngine, MXNet and NumPy 1.23. They need x86-64 Linux and Python 3.10. ***"
	@test -z "$(and $(CI),$(HAS_WHEELS))"
endif

# The tests that bear on hosts, against the oldest release of each.
HOST_TESTS := tests/conformance tests/frameworks
test-oldest: .venv-oldest/ready
	@# conda-forge's torch.compile looks for its headers under CONDA_PREFIX.
	CONDA_PREFIX=$(CURDIR)/.venv-oldest OMP_NUM_THREADS=1 \
	    .venv-oldest/bin/pytest -q -n 2 --dist loadfile --oldest $(or $(ARGS),$(HOST_TESTS))

# The page's tests again, in a stock Firefox.
test-firefox: system-firefox .venv/ready
	FIREFOX=$$(command -v firefox-esr || command -v firefox) .venv/bin/pytest -q tests/log/test_log_browser.py

stress: .venv/ready test-firefox
	.venv/bin/pip install -q -r requirements/stress.txt
	.venv/bin/pip install -q --no-deps litdata==0.2.78
	.venv/bin/pytest -v tests/stress/stress_*.py $(ARGS)

BENCHMARKS ?= torch_clip gate update rounding recovery torch_optim counts optim_counts rules ranks scaling log check jax_clip paddle_clip
LEGACY_BENCHMARKS ?= megengine_clip mxnet_clip
bench: .venv/ready $(LEGACY)
	set -e; for name in $(BENCHMARKS); do .venv/bin/python benchmarks/$$name.py; done
	.venv/bin/python benchmarks/faults cost
	set -e; for name in $(if $(LEGACY),$(LEGACY_BENCHMARKS)); do .venv-legacy/bin/python benchmarks/$$name.py; done

# With the Python that already has PyTorch and Triton for this GPU. It installs nothing.
gpu:
	$(PYTHON) benchmarks/gpu.py

.venv/ready: requirements/test.txt requirements/demo.txt requirements/recipes.txt $(NATIVE)
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	scripts/install-torch .venv
	@# The tests import few of these packages' files, so Python compiles only those.
	.venv/bin/pip install -q --no-compile -r requirements/test.txt -e .
	@# Only two of timm's files are used, as references, so its own requirements are not needed.
	.venv/bin/pip install -q --no-deps timm==1.0.32
	touch $@

.venv-demo/ready: requirements/demo.txt $(NATIVE)
	test -x .venv-demo/bin/pip || $(PYTHON) -m venv .venv-demo
	scripts/install-torch .venv-demo
	.venv-demo/bin/pip install -q -r requirements/demo.txt -e .
	touch $@

.venv-legacy/ready: requirements/legacy.txt $(NATIVE)
	test -x .venv-legacy/bin/pip || $(PYTHON310) -m venv .venv-legacy
	.venv-legacy/bin/pip install -q -r requirements/legacy.txt -e .
	touch $@

# PyPI's PyTorch for Linux brings CUDA with it, and conda-forge has one without.
.venv-oldest/bin/python:
	$(CONDA) create -q -y -p $(CURDIR)/.venv-oldest --override-channels -c conda-forge \
	    python=3.10 pip "pytorch=2.7.0=cpu_*"

.venv-oldest/ready: requirements/oldest.txt $(NATIVE) | .venv-oldest/bin/python
	.venv-oldest/bin/pip install -q -r requirements/oldest.txt -e .
	touch $@
