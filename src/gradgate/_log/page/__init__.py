"""The page: one file with its data, its scripts and Plotly inside, and nothing to fetch."""
