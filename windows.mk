# The checks of tests/platforms on Windows's Python, under Wine. It needs micromamba, and from Debian:
#   apt-get install --no-install-recommends wine wine64 binutils-mingw-w64-x86-64
# make test-windows CHECKS="readme or saving" runs a part.
WINDOWS := $(CURDIR)/build/windows
# NumPy needs Microsoft's C runtime in place of Wine's. Wine's debugger would start at every crash.
WINE := WINEPREFIX="$(WINDOWS)/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=;ucrtbase=n,b" \
	WINEPATH="Z:$(WINDOWS)/python;Z:$(WINDOWS)/python/Library/bin" PYTHONPATH="Z:$(WINDOWS)/own;Z:$(WINDOWS)/site" wine

.PHONY: test-windows

# Python does not start under Wine if its output is a file, hence the pipe.
test-windows: private SHELL := bash -o pipefail
test-windows: build/windows/.site build/windows/.prefix build/windows/python/bcryptprimitives.dll
	rm -rf build/windows/own
	mkdir -p build/windows/own
	cp -r opframe build/windows/own/opframe
	cp -r kernels build/windows/own/opframe_kernels
	install -D ops.yaml build/windows/own/opframe/data/ops.yaml
	cd build/windows && $(WINE) python/python.exe -m pytest --noconftest -o pythonpath= -p no:cacheprovider -v --durations=0 \
		-k "$(CHECKS)" ../../tests/platforms/check_platform.py </dev/null 2>&1 | cat

build/windows/python/python.exe:
	micromamba create --yes --quiet --prefix "$(WINDOWS)/python" --platform win-64 -c conda-forge python=3.11

# pip judges environment markers by this machine, so it would leave out colorama.
build/windows/.site: setup.cfg | $(BIN)/python
	rm -rf build/windows/site
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target build/windows/site \
		--only-binary=:all: --python-version 3.11 --platform win_amd64 $(REQUIREMENTS) onnx pytest colorama
	touch $@

build/windows/.prefix: | build/windows/python/python.exe
	$(WINE) winecfg -v win10 </dev/null
	touch $@

# Wine 8 lacks this part of Windows, from which safetensors takes random bytes. An older function gives them too.
build/windows/python/bcryptprimitives.dll: | build/windows/python/python.exe
	printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >build/windows/random.def
	x86_64-w64-mingw32-ld --dll --entry 0 -o $@ build/windows/random.def
