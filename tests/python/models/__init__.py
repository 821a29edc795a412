"""`fovea.accelerate` and the other integrations."""
