"""The real code over a simulated store and clock. A seed decides everything, so a failure replays from it."""
