# The checks of docs/cuda.md. Only gpu-check needs a GPU.
CUDA_TORCH ?= 2.14.1
CUDA_VENV ?= build/venv-$(CUDA_TORCH)

.PHONY: emulate quick-emulate sanitize-emulated cuda-mutants cuda-build cuda-wheels
.PHONY: gpu-check rehearse-gpu-check

EMULATED = $(BIN)/python -m pytest --device emulated $(ARGS)

emulate: $(INSTALLED)-test
	$(EMULATED)

quick-emulate: $(INSTALLED)-test
	$(EMULATED) tests/device
	$(EMULATED) tests/families/test_ops.py -k native --shard 0/9

sanitize-emulated: $(INSTALLED)-test
	$(BIN)/python -m pytest tests/long/emulated.py -k sanitizers $(ARGS)

cuda-mutants: $(INSTALLED)-test
	$(BIN)/python -m pytest tests/long/emulated.py -k catches $(ARGS)

cuda-build:
	@command -v nvcc > /dev/null || test -x "$${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" || { \
		echo "There is no nvcc, so the CUDA kernels can't be compiled. Put it on PATH, or set CUDA_HOME."; \
		exit 1; }
	$(MAKE) $(CUDA_VENV)/.installed-$(CUDA_TORCH) VENV=$(CUDA_VENV) TORCH=$(CUDA_TORCH)
	$(CUDA_VENV)/bin/python tools/cuda_build.py $(CARDS) $(if $(PARTS),--parts $(PARTS))

# It makes an environment of 6 GB in the temporary folder, and removes it.
cuda-wheels: $(INSTALLED)-test
	CUDA_TORCH=$(CUDA_TORCH) $(BIN)/python -m pytest tests/long/cuda_wheels.py $(ARGS)

# It installs nothing: $(PYTHON) needs torch, ninja, pytest, SciPy and mpmath.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

rehearse-gpu-check: $(INSTALLED)-test
	$(BIN)/python tools/gpu_check.py --rehearse $(ARGS)
