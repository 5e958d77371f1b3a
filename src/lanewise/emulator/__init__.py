"""Runs code objects as threaded code over native handlers. docs/architecture.md has the tour."""
