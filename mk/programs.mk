# Compiles the sources and links the daemon, the client library and loaderctl.

sources = $(sort $(shell find $1 -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$1)

SHARED_OBJECTS := $(call objects,$(call sources,common proto))
DAEMON_OBJECTS := $(call objects,$(call sources,daemon))
CLIENT_OBJECTS := $(call objects,$(call sources,client))
CTL_OBJECTS := $(call objects,$(call sources,ctl))

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wundef -Wformat-security
WARNINGS += $(if $(filter 1,$(WERROR)),-Werror)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)

ALL_CPPFLAGS := -I. -isystem $(CUDA_INCLUDE) $(call library_cflags,$(DAEMON_LIBRARIES)) -D_GNU_SOURCE \
	-DLOADERD_VERSION='"$(VERSION)"' -DLOADERD_BINDIR='"$(PREFIX)/bin"' $(CPPFLAGS)
ALL_CFLAGS := -std=gnu11 -pthread -fPIC -fno-semantic-interposition -fstack-protector-strong $(WARNINGS) \
	$(SANITIZER_FLAGS) $(CFLAGS)
ALL_LDFLAGS := $(SANITIZER_FLAGS) -Wl,--as-needed -Wl,-z,relro,-z,now $(LDFLAGS)

# V=1 shows whole commands.
step = $(if $(filter 1,$(V)),,@printf '  %-4s %s\n' $1 $@;) mkdir -p $(@D);
link = $(call step,LD) $(CC) $(ALL_LDFLAGS) -o $@ $(filter %.o %.a,$^) $1 $(LIBC_LIBS)

SONAME := libloaderd.so.$(SOVERSION)
PROGRAMS := $(BUILD)/loaderd $(BUILD)/loaderctl

.PHONY: all FORCE
all: $(PROGRAMS) $(BUILD)/libloaderd.so

# Rewritten only when a setting changes, which then rebuilds everything.
$(BUILD)/settings: export SETTINGS := $(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) $(ALL_LDFLAGS) STATIC=$(STATIC)
$(BUILD)/settings: FORCE
	@mkdir -p $(@D); echo "$$SETTINGS" | cmp -s - $@ || echo "$$SETTINGS" >$@

$(BUILD)/obj/%.o: %.c $(BUILD)/settings | $(CUDA_INCLUDE)/cuda.h
	$(call step,CC) $(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/loaderd: $(DAEMON_OBJECTS) $(SHARED_OBJECTS)
	$(call link,$(call libs,$(DAEMON_LIBRARIES)))

$(BUILD)/loaderctl: $(CTL_OBJECTS) $(CLIENT_OBJECTS) $(SHARED_OBJECTS)
	$(call link,$(call libs,$(JSON_LIBRARY)))

# nodelete: the library's thread may outlive a dlclose.
LIBRARY_LDFLAGS := -shared -Wl,-soname,$(SONAME),--version-script=mk/libloaderd.map,-z,nodelete,-z,defs
$(BUILD)/$(SONAME): $(CLIENT_OBJECTS) $(SHARED_OBJECTS) mk/libloaderd.map
	$(call link,$(LIBRARY_LDFLAGS))

$(BUILD)/libloaderd.so: $(BUILD)/$(SONAME)
	@ln -sf $(SONAME) $@

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
