"""Evaluates and exports trained policies: tests, validation, `load_policy`, ONNX and C."""
