# Checks and benchmarks on a real card, offline, with nothing installed from this checkout. See docs/cuda.md.
#   make gpu [PYTHON=python3] [SHARED=../shared] [PART=checks]
PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)
SHARED ?= ../shared
GPU_PARTS := checks battery-1 battery-2 battery-3 battery-4 transpose shuffle im2col col2im
PART ?= $(GPU_PARTS)

# The folder `kernels` is imported as `opframe_kernels`, which a link provides in place of an installation.
GPU_PATH := build/gpu
GPU_PYTHON = PYTHONUNBUFFERED=1 SHARED="$(SHARED)" \
	PYTHONPATH="$(CURDIR):$(CURDIR)/$(GPU_PATH):$(CURDIR)/tests/cuda$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
GPU_PYTEST = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest -q -p backend -m "slow or not slow"

.PHONY: gpu gpu-link $(GPU_PARTS:%=gpu-%)

# One part at a time, so that none disturbs a benchmark, and all of them even if one fails.
gpu:
	$(if $(filter-out $(GPU_PARTS),$(PART)),$(error PART is one of $(GPU_PARTS), but is $(PART)))
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(PART:%=gpu-%)

$(GPU_PARTS:%=gpu-%): gpu-link

gpu-link:
	@mkdir -p $(GPU_PATH) && ln -sfn ../../kernels $(GPU_PATH)/opframe_kernels

gpu-checks:
	$(GPU_PYTEST) tests/cuda/check_ops.py tests/cuda/check_loops.py tests/cuda/check_device.py tests/cuda/check_card.py

gpu-battery-1 gpu-battery-2 gpu-battery-3 gpu-battery-4: gpu-battery-%:
	$(GPU_PYTEST) tests/cuda/check_battery.py --battery-share $*/4

gpu-transpose gpu-shuffle gpu-im2col gpu-col2im: gpu-%:
	$(GPU_PYTHON) benchmarks/gpu.py $*
