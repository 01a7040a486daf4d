"""From runs to a result: statistics across seeds, figures and the report."""
