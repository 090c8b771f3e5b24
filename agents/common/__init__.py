"""The interface, the settings and the maths that the other folders share."""
