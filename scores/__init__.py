"""Learning scores beside published figures and peers: `make scores`."""
