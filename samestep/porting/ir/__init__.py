"""A step as a graph of pure expressions, and the running of such a graph on a device."""
