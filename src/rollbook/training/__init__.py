"""The one training loop, and what it joins together."""
