"""Finding what is wrong with an env, by playing it exactly as it is wrapped."""
