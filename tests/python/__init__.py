"""A package, so that no folder of tests shadows a library of the same name."""
