"""One adapter per env adapter, all giving one step protocol."""
