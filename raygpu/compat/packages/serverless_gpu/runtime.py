from raygpu.runtime import *  # noqa: F403
