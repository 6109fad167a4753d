"""One module per framework. Each needs its own extra."""
