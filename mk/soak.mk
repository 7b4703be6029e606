# What the fault tests need, and `make soak`, which runs them at full size.

SYSTEM_LIBS += $(call libs,$(PNG_LIBRARY) zlib)
