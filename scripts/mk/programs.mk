# Compiles the sources and links the daemon, the client library and loaderctl.

sources = $(sort $(shell find $1 -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$1)

C_FOLDERS := common proto daemon client decoder ctl tests examples
C_SOURCES := $(call sources,$(C_FOLDERS))
COMMON_OBJECTS := $(call objects,$(call sources,common proto))
# An archive, so that each program takes only what it calls: the client library needs nothing but libc.
COMMON_ARCHIVE := $(BUILD)/obj/common.a
DAEMON_OBJECTS := $(call objects,$(call sources,daemon))
CLIENT_OBJECTS := $(call objects,$(call sources,client))
CTL_OBJECTS := $(call objects,$(call sources,ctl))

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wundef -Wformat-security
WARNINGS += $(if $(filter 1,$(WERROR)),-Werror)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)

ALL_CPPFLAGS := -I. -isystem $(CUDA_INCLUDE) $(call library_cflags,$(DAEMON_LIBRARIES) $(LOADED_LIBRARIES)) -D_GNU_SOURCE \
	-DLOADERD_VERSION='"$(VERSION)"' $(CPPFLAGS)
# Where the client looks for the daemon. It stands apart so that a new PREFIX recompiles little.
BINDIR_FLAG := -DLOADERD_BINDIR='"$(PREFIX)/bin"'
ALL_CFLAGS := -std=gnu11 -pthread -fPIC -fno-semantic-interposition -fstack-protector-strong $(WARNINGS) \
	$(SANITIZER_FLAGS) $(CFLAGS)
ALL_LDFLAGS := $(SANITIZER_FLAGS) -Wl,--as-needed -Wl,-z,relro,-z,now $(LDFLAGS)

# V=1 shows whole commands.
step = $(if $(filter 1,$(V)),,@printf '  %-4s %s\n' $1 $@;) mkdir -p $(@D);
link = $(call step,LD) $(CC) $(ALL_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $1 $(LIBC_LIBS)

# Builds targets on every core, in a make of its own, which sees the libraries that were just installed.
parallel_make = $(MAKE) $(if $(filter 1,$(V)),,--silent) $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

SONAME := libloaderd.so.$(SOVERSION)
PROGRAMS := $(BUILD)/loaderd $(BUILD)/loaderctl

.PHONY: all FORCE
all: $(PROGRAMS) $(BUILD)/libloaderd.so

# Each of these files is rewritten only when its text changes, which then redoes the steps that depend on it.
LINK_SETTINGS := $(BUILD)/settings.link
$(BUILD)/settings.compile: export SETTINGS = $(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS)
$(BUILD)/settings.prefix: export SETTINGS = $(PREFIX)
$(LINK_SETTINGS): export SETTINGS = $(ALL_LDFLAGS) STATIC=$(STATIC) $(DAEMON_LIBRARIES) $(C_SOURCES)
$(BUILD)/settings.compile $(BUILD)/settings.prefix $(LINK_SETTINGS): FORCE | check-libraries
	@mkdir -p $(@D); echo "$$SETTINGS" | cmp -s - $@ || echo "$$SETTINGS" >$@

$(call objects,$(shell grep -l LOADERD_BINDIR $(C_SOURCES))): $(BUILD)/settings.prefix
$(BUILD)/obj/%.o: %.c $(BUILD)/settings.compile | $(CUDA_INCLUDE)/cuda.h
	$(call step,CC) $(CC) $(ALL_CPPFLAGS) $(BINDIR_FLAG) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

$(COMMON_ARCHIVE): $(COMMON_OBJECTS) $(LINK_SETTINGS)
	$(call step,AR) rm -f $@; $(AR) qcs $@ $(filter %.o,$^)

$(BUILD)/loaderd: $(DAEMON_OBJECTS) $(COMMON_ARCHIVE) $(LINK_SETTINGS)
	$(call link,$(call libs,$(DAEMON_LIBRARIES)))

$(BUILD)/loaderctl: $(CTL_OBJECTS) $(CLIENT_OBJECTS) $(COMMON_ARCHIVE) $(LINK_SETTINGS)
	$(call link,$(call libs,$(JSON_LIBRARY) $(PNG_LIBRARY)))

# nodelete: the library's thread may outlive a dlclose.
LIBRARY_LDFLAGS := -shared -Wl,-soname,$(SONAME),--version-script=scripts/mk/libloaderd.map,-z,nodelete,-z,defs
$(BUILD)/$(SONAME): $(CLIENT_OBJECTS) $(COMMON_ARCHIVE) scripts/mk/libloaderd.map $(LINK_SETTINGS)
	$(call link,$(LIBRARY_LDFLAGS))

# The Python package loads this on demand. It holds the kernels as text.
DECODER := libloaderd-decoder.so
DECODER_LDFLAGS := -shared -Wl,--version-script=scripts/mk/libloaderd-decoder.map,-z,nodelete,-z,defs
$(BUILD)/obj/decoder/launch.o: $(wildcard decoder/*.cu)
$(BUILD)/$(DECODER): $(call objects,$(call sources,decoder)) $(COMMON_ARCHIVE) scripts/mk/libloaderd-decoder.map \
		$(LINK_SETTINGS)
	$(call link,$(DECODER_LDFLAGS))

$(BUILD)/libloaderd.so: $(BUILD)/$(SONAME)
	@ln -sf $(SONAME) $@

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
