"""Networks as torch modules, and the devices that run them. Everything here loads torch."""
