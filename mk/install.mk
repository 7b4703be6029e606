# Installs the programs, the library, its header and its pkg-config file.

LIBDIR ?= $(PREFIX)/lib
LIBRARY_FILE := libloaderd.so.$(VERSION)

bin_dir = $(DESTDIR)$(PREFIX)/bin
lib_dir = $(DESTDIR)$(LIBDIR)
include_dir = $(DESTDIR)$(PREFIX)/include
# The loader's cache is root's, and of no concern to a staged install.
refresh_cache = $(if $(DESTDIR),,if [ "$$(id -u)" = 0 ]; then PATH="$$PATH:/sbin" ldconfig; fi)

.PHONY: install uninstall
install: all
	install -d '$(bin_dir)' '$(include_dir)' '$(lib_dir)/pkgconfig'
	install -m 755 $(PROGRAMS) '$(bin_dir)'
	install -m 644 client/loaderd.h '$(include_dir)'
	install -m 755 $(BUILD)/$(SONAME) '$(lib_dir)/$(LIBRARY_FILE)'
	ln -sf $(LIBRARY_FILE) '$(lib_dir)/$(SONAME)'
	ln -sf $(SONAME) '$(lib_dir)/libloaderd.so'
	sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@VERSION@|$(VERSION)|' mk/loaderd.pc.in \
		>'$(lib_dir)/pkgconfig/loaderd.pc'
	chmod 644 '$(lib_dir)/pkgconfig/loaderd.pc'
	@$(refresh_cache)

uninstall:
	rm -f $(foreach file,$(notdir $(PROGRAMS)),'$(bin_dir)/$(file)') '$(include_dir)/loaderd.h'
	rm -f $(foreach file,$(LIBRARY_FILE) $(SONAME) libloaderd.so pkgconfig/loaderd.pc,'$(lib_dir)/$(file)')
	@$(refresh_cache)
