"""The `triton.backends` entry point, whose two modules Triton finds by name."""

import triton  # noqa: F401  (first, or it would search one of the two while that is half imported)
