"""How CSV files become a data set. Only `sets/table.py` imports this, and late, as it needs pyarrow."""
