"""The replay buffer. Observations lie on the device; the host keeps the books."""
