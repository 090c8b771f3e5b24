# `make` builds top.TARGET.xclbin with Vitis. To run an emulation target, set XCL_EMULATION_MODE to
# it and EMCONFIG_PATH to this folder. XRT finds xrt.ini by XRT_INI_PATH.
# TARGET is hw, hw_emu or, with a Vitis before 2025.1, sw_emu.
# AMD calls `v++ -c -k` legacy from Vitis 2026.2, but still accepts it.
TARGET ?= @target
PLATFORM := @platform
KERNELS := @kernels
VPP ?= v++

all: top.$(TARGET).xclbin $(if $(filter hw,$(TARGET)),,emconfig.json)

%.$(TARGET).xo: %.cpp top.h
	$(VPP) -c -t $(TARGET) --platform $(PLATFORM) -k $* -I. -o $@@ $<

top.$(TARGET).xclbin: $(KERNELS:=.$(TARGET).xo) dev.cfg
	$(VPP) -l -t $(TARGET) --config dev.cfg -o $@@ $(filter %.xo,$^)

emconfig.json:
	emconfigutil --platform $(PLATFORM)

.PHONY: all
