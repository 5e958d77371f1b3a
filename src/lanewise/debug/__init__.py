"""Looking inside kernels as they run. Each tool is a `with` block that applies to every launch made within it."""

from lanewise.debug.nans import find_nans
from lanewise.debug.profiling import Profile, profile
from lanewise.debug.snapshot import Stop
from lanewise.debug.stopping import Trace, stop_at, trace

__all__ = ["Profile", "Stop", "Trace", "find_nans", "profile", "stop_at", "trace"]
