# Installs what a build needs: system packages from apt, Python packages into a virtual environment.

install_packages = PYTHON='$(PYTHON)' PKG_CONFIG='$(PKG_CONFIG)' scripts/install-packages.sh
BUILD_NEEDS := --command $(firstword $(CC)):build-essential $(PKG_CONFIG):pkg-config \
	--python ensurepip:python3-venv --library $(DAEMON_LIBRARIES)

.PHONY: deps test-deps lint-deps check-libraries
deps:
	@$(install_packages) $(BUILD_NEEDS)

# nvcc compiles the example with the C++ compiler.
test-deps:
	@$(install_packages) $(BUILD_NEEDS) $(TEST_LIBRARY) $(if $(NVCC),--command g++:g++)

lint-deps: test-deps
	@$(install_packages) --command clang-format:clang-format clang-tidy:clang-tidy shellcheck:shellcheck

# A plain `make` installs nothing, but says what is missing before the compiler stumbles over it.
check-libraries:
	@$(install_packages) --check --library $(DAEMON_LIBRARIES)

VENV := $(TOOLS)/venv
$(VENV)/bin/pip:
	$(call step,VENV) $(PYTHON) -m venv $(VENV)

# FOLDER.stamp stands for the packages of FOLDER/requirements.txt.
$(VENV)/%.stamp: %/requirements.txt $(VENV)/bin/pip
	@echo "Installing the Python packages of $< into $(VENV)."
	@$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@
