"""One adapter per env library, all giving one step protocol."""
