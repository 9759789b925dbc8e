# Checks and benchmarks on a real card, offline, with nothing installed from this checkout. See docs/cuda.md.
#   make gpu [PYTHON=python3] [PART=first]
PYTHON ?= $(if $(wildcard .venv/bin/python),.venv/bin/python,python3)
GPU_BATTERY := $(addprefix battery-,1 2 3 4 5 6 7 8)
# The most telling come first.
GPU_PARTS := first ops model convolution indexed loops col2im im2col shuffle transpose $(GPU_BATTERY)
PART ?= $(GPU_PARTS)
PART_SECONDS ?= 570

# The folder `kernels` is imported as `opframe_kernels`, which a link provides in place of an installation.
GPU_PATH := build/gpu
# An interrupt lets pytest report what it has found so far.
GPU_PYTHON = PYTHONUNBUFFERED=1 \
	PYTHONPATH="$(CURDIR):$(CURDIR)/$(GPU_PATH):$(CURDIR)/tests/cuda$${PYTHONPATH:+:$$PYTHONPATH}" \
	timeout --foreground --signal=INT --kill-after=15 $(PART_SECONDS) $(PYTHON)
GPU_PYTEST = PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(GPU_PYTHON) -m pytest -q --tb=short -p backend -m "slow or not slow"

.PHONY: gpu gpu-ready $(GPU_PARTS:%=gpu-%)

# One part at a time, so that none disturbs a benchmark, and all of them even if one fails.
gpu:
	$(if $(filter-out $(GPU_PARTS),$(PART)),$(error PART is one of $(GPU_PARTS), but is $(PART)))
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(PART:%=gpu-%)

$(GPU_PARTS:%=gpu-%): gpu-ready

gpu-ready:
	@mkdir -p $(GPU_PATH) && ln -sfn ../../kernels $(GPU_PATH)/opframe_kernels
	@$(GPU_PYTHON) tests/cuda/ready.py $(GPU_PATH)

gpu-first:
	$(GPU_PYTEST) tests/cuda/check_device.py tests/cuda/check_card.py

gpu-ops gpu-loops: gpu-%:
	$(GPU_PYTEST) tests/cuda/check_$*.py

$(GPU_BATTERY:%=gpu-%): gpu-battery-%:
	$(GPU_PYTEST) tests/cuda/check_battery.py --battery-share $*/$(words $(GPU_BATTERY))

gpu-model gpu-convolution gpu-indexed: gpu-%:
	$(GPU_PYTHON) benchmarks/gpu_layers.py $*

gpu-transpose gpu-shuffle gpu-im2col gpu-col2im: gpu-%:
	$(GPU_PYTHON) benchmarks/gpu.py $*
