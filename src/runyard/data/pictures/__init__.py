"""Reading pictures and captions, and making the shapes data set."""
