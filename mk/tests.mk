# Builds the simulated driver and the test programs, and runs the suites.

DRIVER := $(BUILD)/driver/libcuda.so.1
DRIVER_OBJECTS := $(call objects,$(call sources,tests/driver))
UNIT_OBJECTS := $(call objects,$(call sources,tests/unit))
SYSTEM_OBJECTS := $(call objects,$(call sources,tests/system))

UNIT_LIBS = $(call libs,$(DAEMON_LIBRARIES)) $(call shared_libs,$(TEST_LIBRARY))
SYSTEM_LIBS = -L$(BUILD) -lloaderd -Wl,-rpath,'$$ORIGIN/..' $(call libs,$(JSON_LIBRARY)) \
	$(call shared_libs,$(TEST_LIBRARY))

# Symbolic, so that the addresses it hands out are those of its own functions.
DRIVER_LDFLAGS := -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete,-z,defs
$(DRIVER): $(DRIVER_OBJECTS) $(SHARED_OBJECTS)
	$(call link,$(DRIVER_LDFLAGS))

# An archive, so that a test links only what it calls. ONLY=daemon/order builds no other part of the daemon.
ARCHIVE_OBJECTS := $(filter-out %/daemon/main.o,$(if $(ONLY),$(call objects,$(call sources,$(ONLY))),$(DAEMON_OBJECTS)))
$(BUILD)/tests/daemon.a: $(ARCHIVE_OBJECTS) $(SHARED_OBJECTS) $(if $(ONLY),FORCE)
	$(call step,AR) rm -f $@; $(AR) qcs $@ $(filter %.o,$^)

$(BUILD)/tests/unit: $(UNIT_OBJECTS) $(BUILD)/tests/daemon.a
	$(call link,$(UNIT_LIBS))

$(BUILD)/tests/system: $(SYSTEM_OBJECTS) $(SHARED_OBJECTS) $(BUILD)/libloaderd.so
	$(call link,$(SYSTEM_LIBS))

# unit-NAME holds the tests of tests/unit/NAME*.c alone.
.SECONDEXPANSION:
.PRECIOUS: $(BUILD)/obj/%.o
$(BUILD)/tests/unit-%: $$(call objects,$$(wildcard tests/unit/$$**.c tests/unit/support*.c)) $(BUILD)/tests/daemon.a
	$(call link,$(UNIT_LIBS))
