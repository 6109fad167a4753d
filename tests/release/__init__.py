"""What a release promises: its interface stays, its stores keep opening, and its docs run."""
