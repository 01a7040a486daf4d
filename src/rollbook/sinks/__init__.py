"""Views of a run as it is written. Each gets the rows after the journal has them."""
