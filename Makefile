# Builds, tests and installs loaderd. docs/building.md lists the targets and the settings.

BUILD ?= build
PREFIX ?= /usr/local
CFLAGS ?= -O2 -g
PYTHON ?= python3
PKG_CONFIG ?= pkg-config
# Downloaded things, which all build folders share.
TOOLS ?= build/tools

VERSION := $(file <VERSION)
SOVERSION := 0

MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.DEFAULT_GOAL := all

include mk/libraries.mk
include mk/cuda.mk
include mk/programs.mk
include mk/tests.mk
