"""Where pickles from release 0.1.0, such as a config inside a checkpoint, find their classes."""

from autotune.schema.records import *  # noqa: F403
from autotune.schema.records import PooledResult as Quote  # noqa: F401
