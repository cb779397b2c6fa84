"""The graph of pure expressions that a step becomes, and the code that runs it on a device."""
