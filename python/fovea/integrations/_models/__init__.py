"""The adapters that come with fovea."""
