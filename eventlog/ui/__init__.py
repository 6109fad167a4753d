"""The web console that `eventlog ui` serves. It needs the `ui` extra, and offers no Python interface."""
