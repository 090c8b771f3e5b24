"""Support for slow links: measuring them, compressing arrays and sharing weights."""
