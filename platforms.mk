# Runs tests/platforms on other systems, from Linux on x86. This shows whether code is right, and nothing of its speed.
#   make test-arm [CHECKS="readme or saving"] [ARM_CPU=cortex-a72]
PLATFORM_CHECKS := -m pytest -v --durations=0 --noconftest -p no:cacheprovider tests/platforms/check_platform.py
REQUIREMENTS = $(shell python3 -c "import configparser, shlex; (c := configparser.ConfigParser()).read('setup.cfg'); \
	print(shlex.join(c['options']['install_requires'].split()))")

.PHONY: test-arm

# It needs qemu-user-static and micromamba. The tutorial's commands compile too many kernels to be run by default.
ARM := $(CURDIR)/build/arm
ARM_CPU ?= neoverse-n1
test-arm: $(ARM)/python/bin/emulated $(ARM)/site/.installed
	QEMU_CPU=$(ARM_CPU) OMP_NUM_THREADS=1 OPFRAME_CACHE_DIR=$(ARM)/cache PYTHONPATH="$(CURDIR):$(ARM)/site" \
		$< $(PLATFORM_CHECKS) -k "$(or $(CHECKS),not commands)"

$(ARM)/python/bin/python3.11:
	micromamba create -y -q -p $(ARM)/python --platform linux-aarch64 -c conda-forge \
		python=3.11 sysroot_linux-aarch64 libstdcxx

# Python takes this script for its own executable, so the processes that it starts are emulated too.
$(ARM)/python/bin/emulated: | $(ARM)/python/bin/python3.11
	printf '#!/bin/sh\nexec qemu-aarch64-static -0 "$$0" -L "%s" "%s" "$$@"\n' \
		$(ARM)/python/aarch64-conda-linux-gnu/sysroot $| > $@
	chmod +x $@

$(ARM)/site/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-warn-conflicts --target $(@D) --only-binary=:all: \
		--python-version 3.11 $(foreach glibc,_2_28 _2_27 2014,--platform manylinux$(glibc)_aarch64) \
		$(REQUIREMENTS) pytest onnx
	ln -sfn $(CURDIR)/kernels $(@D)/opframe_kernels
	touch $@
