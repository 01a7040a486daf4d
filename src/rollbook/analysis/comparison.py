"""The former name of `compare.py`."""

from rollbook.analysis.compare import compare as compare
