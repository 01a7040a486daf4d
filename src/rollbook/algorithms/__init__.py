"""One file per algorithm. They know nothing of envs, logging or workers."""
