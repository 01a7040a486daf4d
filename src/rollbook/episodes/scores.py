"""Where an episode's score comes from."""

from typing import Literal

# raw:    taken below all shaping, or from the env library's own raw channel
# record: an inner Monitor's or RecordEpisodeStatistics' total
# seen:   the reward as the env returned it, with no sign of shaping
# shaped: the reward as the env returned it, known to be clipped, scaled or split by lives
Reward = Literal["raw", "record", "seen", "shaped"]
