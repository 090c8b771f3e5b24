"""Networks on a device."""
