# `make demo` and `make test` set everything up in VENV the first time.
# These are set on the command line only: clusters often export a DATA of their own.
VENV = .venv
DATA =
FLAGS =
PYTHON_VERSION =
BIN = $(VENV)/bin
BUILT = $(VENV)/.te-backend-built

# The newest release is in VENV. The oldest gets a venv of its own, with the oldest Python.
OLDEST = 0.16.1
BETWEEN = 0.17.1 0.18.2 0.19.2 0.20.1
RELEASE_TESTS = -m pytest -p no:cacheprovider tests/plugin -m every_release $(FLAGS)

# Tests start many interpreters, which would otherwise each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

FRAMEWORKS = bridge swift verl
LAYER_PIP = $@/bin/python -m pip install --quiet

.PHONY: demo test lint wheel releases test-releases test-frameworks test-downloads
demo: $(BUILT)
	@$(BIN)/python examples/demo.py $(DATA) $(FLAGS)

test: $(BUILT)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(FLAGS)

test-downloads: $(BUILT)
	$(BIN)/python -m pytest --downloads tests/test_downloads.py $(FLAGS)

releases: $(addprefix build/megatron-,$(OLDEST) $(BETWEEN))

test-releases: $(addprefix test-on-,$(OLDEST) $(BETWEEN))

# The path keeps the tests' subprocesses from running the copy that was installed there.
test-on-$(OLDEST): build/megatron-$(OLDEST)
	PYTHONPATH=$(CURDIR) $</bin/python $(RELEASE_TESTS)

test-on-%: build/megatron-% $(BUILT)
	PYTHONPATH=$(abspath $<) $(BIN)/python $(RELEASE_TESTS)

test-frameworks: $(addprefix test-in-,$(FRAMEWORKS))

# VENV's own pytest plugins may not suit the versions that a framework pins.
test-in-%: build/framework-%
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $</bin/python -m pytest -p no:cacheprovider \
	    tests/frameworks/test_$**.py $(FLAGS)

lint: $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc -type f) te_backend_jax/*.cpp te_backend_jax/tests/*.cpp

# It is built from an sdist, so nothing from an earlier build gets in. Naming the architectures
# makes a missing compiler an error. conda's g++ writes its own folder into the library's RPATH.
wheel: private export PATH := $(abspath build/wheel-tools/bin):$(PATH)
wheel: build/wheel-tools/.built
	rm -rf build/wheel
	TE_BACKEND_ARCHITECTURES="$${TE_BACKEND_ARCHITECTURES:-89 90a 100}" \
	    pyproject-build --outdir build/wheel .
	wheel unpack --dest build/wheel/unpacked build/wheel/*.whl
	patchelf --remove-rpath build/wheel/unpacked/*/te_backend/_kernels.*.so
	wheel pack --dest-dir build/wheel build/wheel/unpacked/*
	auditwheel repair --wheel-dir dist build/wheel/*.whl

build/wheel-tools/.built:
	python=$$(sh tools/find-python $(PYTHON_VERSION)) && "$$python" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet auditwheel build patchelf wheel
	touch $@

build/megatron-$(OLDEST): | $(BUILT)
	python=$$(PYTHON= sh tools/find-python 3.11) && "$$python" -m venv $@
	TE_BACKEND_ARCHITECTURES=none $@/bin/python -m pip install --quiet \
	    --constraint tools/tested-versions.txt . pytest megatron-core==$(OLDEST)

# As a regular package, it hides the release in VENV whole.
build/megatron-%: | $(BUILT)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ megatron-core==$*
	touch $@/megatron/__init__.py

# A framework's venv lies over VENV, and so shares its torch and its extension.
define layer_over_venv
	$(BIN)/python -m venv $@
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	    > $$(echo $@/lib/python*/site-packages)/below.pth
endef

build/framework-bridge: | $(BUILT)
	$(layer_over_venv)
	$(LAYER_PIP) --constraint tools/tested-versions.txt 'te-backend[bridge]'
	$(LAYER_PIP) --no-deps megatron-bridge==0.8.0

build/framework-swift: | $(BUILT)
	$(layer_over_venv)
	$(LAYER_PIP) ms-swift==4.6.0 mcore-bridge==1.6.5 megatron-core==0.19.2

# This transformers would fail on the newer `kernels` package that lies below it.
build/framework-verl: | $(BUILT)
	$(layer_over_venv)
	$(LAYER_PIP) verl==0.9.1 megatron-core==0.18.2 'transformers>=5.8.1,<5.9' \
	    cachetools diffusers nvidia-modelopt six 'kernels<0.13'
	$(LAYER_PIP) --no-deps megatron-bridge==0.5.1

$(BIN)/python:
	python=$$(sh tools/find-python $(PYTHON_VERSION)) && "$$python" -m venv $(VENV)

$(BUILT): pyproject.toml setup.py te_backend_startup.pth $(wildcard tools/*.py) $(shell find csrc -type f) | $(BIN)/python
	@echo "Installing torch and Megatron, and compiling the kernels. This takes several minutes."
	$(BIN)/python -m pip install --constraint tools/tested-versions.txt --editable '.[dev]'
	touch $@

# The JAX package has venvs of its own, without torch.
JAX_PIP = -m pip install --quiet --no-compile --constraint te_backend_jax/tested-versions.txt
JAX_SETUP = $(addprefix te_backend_jax/,pyproject.toml setup.py tested-versions.txt)

.PHONY: test-jax test-jax-kernels test-paxml
test-jax: build/jax/.built
	cd te_backend_jax && ../build/jax/bin/mypy
	cd te_backend_jax && ../build/jax/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal \
	    --ignore tests/test_kernels.py --ignore tests/test_paxml.py

test-jax-kernels: build/jax/.built
	build/jax/bin/python $(JAX_PIP) --no-deps nvidia-cublas  # The tests' stand-in needs its headers.
	TE_BACKEND_JAX_KERNELS=1 build/jax/bin/python $(JAX_PIP) --editable te_backend_jax
	cd te_backend_jax && ../build/jax/bin/python -m pytest tests/test_kernels.py

test-paxml: build/paxml/.built
	cd te_backend_jax && ../build/paxml/bin/python -m pytest \
	    tests/test_cast.py tests/test_dot.py tests/test_sharding.py tests/test_paxml.py

build/jax/.built: $(JAX_SETUP)
	python=$$(PYTHON= sh tools/find-python) && "$$python" -m venv $(@D)
	TE_BACKEND_JAX_KERNELS=0 $(@D)/bin/python $(JAX_PIP) --editable 'te_backend_jax[dev]'
	touch $@

build/paxml/.built: $(JAX_SETUP)
	python=$$(PYTHON= sh tools/find-python 3.10) && "$$python" -m venv $(@D)
	$(@D)/bin/python $(JAX_PIP) paxml jaxlib pytest safetensors --editable te_backend_jax
	touch $@
