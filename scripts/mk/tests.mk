# Builds the simulated driver and the test programs, and runs the suites.

DRIVER := $(BUILD)/driver/libcuda.so.1
DRIVER_OBJECTS := $(call objects,$(call sources,tests/driver))
RUNNER_OBJECTS := $(if $(findstring thread,$(SANITIZE)),$(call objects,tests/criterion_tsan.c))
RUNNER_OBJECTS += $(if $(filter aarch64,$(MANYLINUX)),$(call objects,tests/criterion_qemu.c))
UNIT_OBJECTS := $(call objects,$(call sources,tests/unit)) $(RUNNER_OBJECTS)
SYSTEM_OBJECTS := $(call objects,$(call sources,tests/system)) $(RUNNER_OBJECTS)

# The older kind of search path also serves the libraries' own dependencies, which a bundle keeps in lib/.
TEST_LIBS = $(call shared_libs,$(TEST_LIBRARY)) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/..:$$ORIGIN/../lib'
# Debian's Criterion needs a later C library than the one that MANYLINUX links against.
TEST_LIBS += $(if $(MANYLINUX),-Xlinker --allow-shlib-undefined)
UNIT_LIBS = $(call libs,$(DAEMON_LIBRARIES)) $(TEST_LIBS)
SYSTEM_LIBS = -L$(BUILD) -lloaderd $(call libs,$(JSON_LIBRARY)) $(TEST_LIBS)

# Symbolic, so that the addresses it hands out are those of its own functions.
DRIVER_LDFLAGS := -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete,-z,defs
$(DRIVER): $(DRIVER_OBJECTS) $(LINK_SETTINGS)
	$(call link,$(DRIVER_LDFLAGS))

# An archive, so that a test links only what it calls. ONLY=daemon/order builds no other part of the daemon.
ARCHIVE_OBJECTS := $(filter-out %/daemon/main.o,$(if $(ONLY),$(call objects,$(call sources,$(ONLY))),$(DAEMON_OBJECTS)))
$(BUILD)/tests/daemon.a: $(ARCHIVE_OBJECTS) $(COMMON_OBJECTS) $(LINK_SETTINGS) $(if $(ONLY),FORCE)
	$(call step,AR) rm -f $@; $(AR) qcs $@ $(filter %.o,$^)

$(BUILD)/tests/unit: $(UNIT_OBJECTS) $(BUILD)/tests/daemon.a
	$(call link,$(UNIT_LIBS))

$(BUILD)/tests/system: $(SYSTEM_OBJECTS) $(COMMON_ARCHIVE) $(BUILD)/libloaderd.so
	$(call link,$(SYSTEM_LIBS))

$(BUILD)/obj/tests/fuse/slowfs.o $(BUILD)/lint/tests/fuse/slowfs.tidy: private ALL_CPPFLAGS += \
	$(call library_cflags,$(FUSE_LIBRARY))
$(BUILD)/tests/slowfs: $(BUILD)/obj/tests/fuse/slowfs.o $(COMMON_ARCHIVE)
	$(call link,$(call libs,$(FUSE_LIBRARY)))

EXAMPLE := $(BUILD)/examples/consumer
$(EXAMPLE): examples/consumer.cu client/loaderd.h $(BUILD)/libloaderd.so
	$(call step,NVCC) $(NVCC) -O2 -Iclient $(if $(filter 1,$(WERROR)),-Werror all-warnings) -o $@ $< \
		-L$(BUILD) -lloaderd -Xlinker -rpath='$$ORIGIN/..'

# Neither nvcc nor an interpreter can take a sanitized library.
TEST_PROGRAMS := $(PROGRAMS) $(BUILD)/$(SONAME) $(DRIVER) $(BUILD)/tests/unit $(BUILD)/tests/system \
	$(BUILD)/tests/slowfs $(if $(SANITIZE),,$(if $(NVCC),$(EXAMPLE)))
with_tools = PATH="$$PATH:$(abspath $(TOOLS))/bin"
run_tests = $(with_tools) PYTHON='$(TEST_PYTHON)' JULIA='$(JULIA)' scripts/run-tests.sh $1 $(BUILD) $(SUITES)
in_plain_suite = $(if $(SANITIZE),,$(if $(filter $1,$(or $(SUITES),$1)),$2))

.PHONY: test-programs test-tools test test-gpu test-bundle
test-programs: all $(TEST_PROGRAMS) $(if $(SANITIZE),,python)

test-tools: $(TEST_PACKAGES) $(call in_plain_suite,python,$(FRAMEWORK_PACKAGES)) \
	$(if $(filter python,$(or $(SUITES),python)),$(SERVERS)) \
	$(call in_plain_suite,julia,$(filter $(FETCHED_JULIA),$(JULIA)))

# The downloads run beside the compiler.
test: DOWNLOADS = test-tools
test-gpu: DOWNLOADS = test-tools JULIA= $(call in_plain_suite,python,$(GPU_PACKAGES))
test test-gpu: test-deps
	@+$(parallel_make) $(DOWNLOADS) & $(parallel_make) test-programs; built=$$?; wait $$! && exit $$built
	@$(call run_tests,$(if $(filter test-gpu,$@),--gpu))

BUNDLE ?= $(BUILD)/bundle
test-bundle: test-deps
	@+$(parallel_make) STATIC=1 test-programs
	@scripts/bundle-tests.sh $(BUILD) '$(BUNDLE)' $(TEST_PROGRAMS:$(BUILD)/%=%)

# unit-NAME holds the tests of tests/unit/NAME*.c alone.
.SECONDEXPANSION:
.PRECIOUS: $(BUILD)/obj/%.o
$(BUILD)/tests/unit-%: $$(call objects,$$(wildcard tests/unit/$$**.c tests/unit/support*.c)) \
		$(RUNNER_OBJECTS) $(BUILD)/tests/daemon.a
	$(call link,$(UNIT_LIBS))
