"""Convolutions on the CPU, which skip the windows that repeat and the zeros that ReLU leaves."""

from rollcast.accel.cpu.conv.stack import ConvStack

__all__ = ["ConvStack"]
