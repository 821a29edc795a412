# Each target sets up what it needs under $(VENV) and $(BUILD). See docs/install.md.

PYTHON ?= python3
VENV ?= .venv
# --system-site-packages reuses the PyTorch that $(PYTHON) already has.
VENV_FLAGS ?=
BUILD ?= build
WHEEL_BUILD ?= $(BUILD)/wheel
DIST ?= dist
JOBS ?= $(shell nproc)
SYSTEM_CMAKE ?= /usr/bin/cmake
export FOVEA_CUDA ?= ON

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Packages are installed without bytecode, and each of the tests' processes would compile PyTorch's.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-compile

# The version of a build requirement, as pyproject.toml gives it.
requirement = '$(shell grep -om1 '"$(1)[<=>][^";]*' pyproject.toml | cut -c2-)'
# The least version of a dependency that it allows.
oldest = $(subst >=,==,$(call requirement,$(1)))
files = $(sort $(shell find $(1) -type f \( -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh' \)))

SOURCES := $(shell find CMakeLists.txt cmake include src python/bindings -type f)
CXX_FILES := $(call files,include src python/bindings tests examples)
CUTLASS := $(abspath $(VENV))/cutlass/cutlass_library/source/include
CONFIGURE := cmake -S . -G Ninja -Wno-unused-cli -DPython_EXECUTABLE=$(BIN)/python \
	-DFOVEA_CUTLASS_INCLUDE_DIR=$(CUTLASS) -DFOVEA_BUILD_EXAMPLES=ON -DFOVEA_BUILD_TESTS=ON

# A machine without nvcc gets NVIDIA's from PyPI, once there are GPU kernels to build or to lint.
NVCC ?= $(CUDACXX)$(shell command -v nvcc)$(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc)
ARCHITECTURES := $(CMAKE_CUDA_ARCHITECTURES)$(CUDAARCHS)$(TORCH_CUDA_ARCH_LIST)
ifeq ($(NVCC)$(filter OFF,$(FOVEA_CUDA)),)
override CUDA_HOME := $(abspath $(VENV))/cuda/nvidia/cu13
export CUDA_HOME
TOOLKIT := $(CUDA_HOME)/lib64
endif
TOOLS := $(VENV)/tools $(if $(ARCHITECTURES)$(shell command -v nvidia-smi),$(TOOLKIT))

.PHONY: help demo figures install toolkit licenses wheel test test-cpp test-python test-oldest \
	test-pip test-wheel soak sanitize kernels aarch64 lint format clean FORCE
.NOTPARALLEL:

help:
	@echo "make demo     build, then compare fovea with PyTorch on a built-in input"
	@echo "make figures  measure on this GPU, and rewrite the tables and charts in docs/"
	@echo "make install  build, and put the fovea command in $(VENV)/bin"
	@echo "make toolkit  put nvcc in $(VENV), if this machine has none"
	@echo "make licenses copy the terms of the third-party code in a wheel into licenses/"
	@echo "make wheel    build one manylinux wheel for every GPU into $(DIST)/; needs no GPU"
	@echo "make test     run the C++ and Python tests (or test-cpp, test-python)"
	@echo "make test-oldest  run a quick subset under the oldest PyTorch and diffusers allowed"
	@echo "make test-pip start a GPU build as pip does, with the system's CMake; needs no GPU"
	@echo "make test-wheel  build a wheel for the CPU alone, and run the demo from it"
	@echo "make soak     check 10,000 random calls, on the GPU if there is one"
	@echo "make sanitize run every GPU kernel under compute-sanitizer"
	@echo "make kernels  compile the GPU kernels and check them for spills; needs no GPU"
	@echo "make aarch64  cross-compile the CPU library, and run its example under QEMU"
	@echo "make lint     run clang-format, clang-tidy, ruff and mypy"
	@echo "make format   rewrite the sources in the project's style"
	@echo "make clean    remove $(BUILD)"

demo: install
	$(BIN)/fovea demo

figures: install
	$(BIN)/python benchmarks/figures.py $(FIGURES_FLAGS)

install: $(BUILD)/installed

toolkit: $(TOOLKIT)

# Where Debian and Red Hat keep the GPL and GCC's exception to it.
GCC_LICENSES ?= $(wildcard /usr/share/doc/libgomp1/copyright /usr/share/common-licenses/GPL-3 \
	/usr/share/licenses/libgcc/COPYING*)
SITE := $(abspath $(VENV))/lib/python*/site-packages
# robin-map and CUB come with no file but their headers' first comment.
FIRST_COMMENT := sed '/\*\//q'
licenses: $(VENV)/tools
	rm -rf $(VENV)/terms
	$(PIP) --quiet --no-deps --target $(VENV)/terms 'nvidia-cuda-runtime==13.0.*' \
		'nvidia-cuda-cccl==13.0.*'
	cat $(SITE)/nanobind-*/licenses/LICENSE > $@/nanobind.txt
	$(FIRST_COMMENT) $(SITE)/nanobind/ext/robin_map/include/tsl/robin_map.h > $@/robin-map.txt
	cat $(VENV)/cutlass/nvidia_cutlass-*/licenses/LICENSE.txt > $@/cutlass.txt
	$(FIRST_COMMENT) $(VENV)/terms/nvidia/cu13/include/cccl/cub/block/block_scan.cuh > $@/cub.txt
	cat $(VENV)/terms/nvidia_cuda_runtime-*/licenses/License.txt > $@/cuda-runtime.txt
	cat $(or $(GCC_LICENSES),$(error set GCC_LICENSES to the files of GCC's licence)) > $@/libgomp.txt

# auditwheel adds the OpenMP runtime, and tags the wheel with the oldest glibc that it runs on.
wheel: $(TOOLS) $(TOOLKIT) licenses
	$(PIP) --quiet 'auditwheel>=6.4' patchelf
	rm -rf $(WHEEL_BUILD)/unrepaired
	$(BIN)/python -m pip wheel --no-deps --no-build-isolation --wheel-dir $(WHEEL_BUILD)/unrepaired \
		-Cbuild-dir=$(WHEEL_BUILD) -Ccmake.define.CMAKE_CUDA_ARCHITECTURES=all \
		-Ccmake.define.FOVEA_CUTLASS_INCLUDE_DIR=$(CUTLASS) .
	auditwheel repair --wheel-dir $(DIST) $(WHEEL_BUILD)/unrepaired/*.whl

test: test-cpp test-python

test-cpp: $(TOOLS)
	$(CONFIGURE) -B $(BUILD)/cpp -DFOVEA_CUDA=$(FOVEA_CUDA)
	cmake --build $(BUILD)/cpp
	ctest --test-dir $(BUILD)/cpp --output-on-failure --no-tests=error

# Neighbouring tests share models and processes, and worksteal keeps them together.
SIDE_BY_SIDE := -n $(JOBS) --maxprocesses 4 --dist worksteal
test-python: $(BUILD)/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(SIDE_BY_SIDE)

# The extension links no part of PyTorch, so the one that is already built serves.
test-oldest: $(BUILD)/installed $(VENV)/oldest/installed
	rm -rf $(BUILD)/oldest && mkdir $(BUILD)/oldest && cp -r python/fovea $(BUILD)/oldest
	cmake --install $(BUILD)/python --component python --prefix $(BUILD)/oldest
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(BUILD))/oldest \
		$(VENV)/oldest/bin/python -m pytest -m oldest $(SIDE_BY_SIDE)

# The README's install: in pip's isolated environment, with the CMake that pip finds outside
# $(VENV). It stops after one small CUDA file, which is what Ninja's ^ asks for.
test-pip: $(VENV)/tools $(TOOLKIT)
	rm -rf $(BUILD)/pip
	CMAKE_EXECUTABLE=$(SYSTEM_CMAKE) TORCH_CUDA_ARCH_LIST=9.0 FOVEA_CUDA=ON \
		$(BIN)/python -m pip wheel --verbose --no-deps --wheel-dir $(BUILD)/pip \
		-Cbuild-dir=$(BUILD)/pip -Cbuild.targets=$(CURDIR)/src/cuda/prepare/header.cu^ \
		-Cinstall.components=none .

# -S leaves out the editable install, and PYTHONPATH brings back the dependencies.
TRIAL := $(abspath $(BUILD))/test-wheel
FROM_WHEEL := PYTHONPATH=$(TRIAL)/site:$$(echo $(SITE)) $(BIN)/python -S
test-wheel: $(BUILD)/installed
	rm -rf $(TRIAL)/dist $(TRIAL)/site
	$(MAKE) wheel FOVEA_CUDA=OFF WHEEL_BUILD=$(TRIAL) DIST=$(TRIAL)/dist
	$(PIP) --quiet --no-deps --target $(TRIAL)/site $(TRIAL)/dist/*manylinux*.whl
	$(FROM_WHEEL) scripts/check_wheel.py
	$(FROM_WHEEL) $(TRIAL)/site/bin/fovea demo

# On a GPU the shards take turns, since each reads the whole card's used memory.
SOAK := OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/python/kernels/test_soak.py --exhaustive
soak: $(BUILD)/installed-test
ifneq ($(shell command -v nvidia-smi),)
	$(SOAK) -m 'exhaustive and gpu'
else
	$(SOAK) -m 'exhaustive and not gpu' -n $(JOBS) --maxprocesses 8
endif

# With PyTorch's cache, a stray access would land in memory that is allocated and already written.
sanitize: $(BUILD)/installed
	$(BIN)/python scripts/launch_kernels.py --coverage
	for tool in memcheck initcheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python scripts/launch_kernels.py || exit; \
	done

# The package test links a program against the installed kernels. Nothing here runs them, so those
# that are not checked for spills skip the optimiser, which takes most of their time. The shared
# kernels for 10.0 keep it, since that assembler can fail on code that the others take.
kernels: $(TOOLS) $(TOOLKIT)
	$(CONFIGURE) -B $(BUILD)/kernels -DCMAKE_CUDA_ARCHITECTURES=90a -DFOVEA_STRICT_KERNELS=ON \
		-DFOVEA_SM80_FLAGS=--Ofast-compile=max
	cmake --build $(BUILD)/kernels --target fovea
	ctest --test-dir $(BUILD)/kernels --output-on-failure --no-tests=error -R '^Package\.'
	$(CONFIGURE) -B $(BUILD)/other-gpus -DCMAKE_CUDA_ARCHITECTURES='80;89;120' \
		-DCMAKE_CUDA_FLAGS=--Ofast-compile=max
	cmake --build $(BUILD)/other-gpus --target fovea_cuda fovea_sm80
	$(CONFIGURE) -B $(BUILD)/blackwell -DCMAKE_CUDA_ARCHITECTURES=100
	cmake --build $(BUILD)/blackwell --target fovea_cuda

aarch64: $(VENV)/tools
	$(CONFIGURE) -B $(BUILD)/aarch64 -DFOVEA_CUDA=OFF -DFOVEA_BUILD_TESTS=OFF \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build $(BUILD)/aarch64
	qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)/aarch64/examples/attention_cpu

# mypy looks for the extension's stub, which the build generates, beside the sources.
lint: $(BUILD)/installed-dev $(TOOLKIT)
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff check .
	ruff format --check .
	cp $(BUILD)/python/python/bindings/_core.pyi python/fovea
	mypy
	$(CONFIGURE) -B $(BUILD)/lint -DCMAKE_CUDA_ARCHITECTURES=90a -DFOVEA_CUDA=$(FOVEA_CUDA) \
		-DFOVEA_BUILD_PYTHON=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(BIN)/python scripts/tidy.py --jobs $(JOBS) $(BUILD)/lint

format: $(BUILD)/installed-dev
	clang-format -i $(CXX_FILES)
	ruff check --fix-only .
	ruff format .

clean:
	rm -rf $(BUILD)

# CUTLASS goes in a folder of its own: only its headers are needed, not its Python dependencies.
$(VENV)/tools: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(PIP) --quiet 'pip>=23.1' cmake ninja $(call requirement,scikit-build-core) \
		$(call requirement,nanobind) typing_extensions
	$(PIP) --quiet --no-deps --upgrade --target $(VENV)/cutlass $(call requirement,nvidia-cutlass)
	touch $@

# uv, since pip takes minutes over a second PyTorch. Its compiler imports setuptools, undeclared.
$(VENV)/oldest/installed: $(VENV)/tools
	$(PIP) --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r pyproject.toml --extra test \
		setuptools $(call oldest,torch) $(call oldest,diffusers) $(call oldest,transformers) \
		$(call oldest,pydantic)
	touch $@

# The wheels lack two names that nvcc and CMake look for.
$(abspath $(VENV))/cuda/nvidia/cu13/lib64: | $(VENV)/tools
	$(PIP) --quiet --upgrade --no-warn-conflicts --target $(VENV)/cuda \
		'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'
	ln -sf libcudart.so.13 $(@D)/lib/libcudart.so
	ln -s lib $@

# Rewritten only when it changes, so that another architecture or a deleted source rebuilds.
SETTINGS := $(FOVEA_CUDA) $(ARCHITECTURES) $(SOURCES) $(shell find python/fovea -name '*.py')
$(BUILD)/settings: FORCE
	@mkdir -p $(BUILD)
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' > $@

# An editable install, so Python edits need no rebuild; installed-EXTRA adds that extra.
$(BUILD)/installed $(BUILD)/installed-test $(BUILD)/installed-dev: \
		$(TOOLS) $(BUILD)/settings $(SOURCES)
	@cmake -DFOVEA_CUDA=$(FOVEA_CUDA) -P cmake/FoveaArchitectures.cmake
	$(PIP) --no-build-isolation -Cbuild-dir=$(BUILD)/python \
		-Ccmake.define.FOVEA_CUTLASS_INCLUDE_DIR=$(CUTLASS) \
		--editable '.$(patsubst installed-%,[%],$(filter installed-%,$(@F)))'
	touch $(sort $@ $(BUILD)/installed)
