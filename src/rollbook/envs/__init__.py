"""One adapter per env convention, all giving one step protocol."""
