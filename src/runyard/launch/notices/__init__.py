"""`notify:` tells the user that a run or a sweep has ended, or hangs."""
