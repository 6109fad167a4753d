"""Files in and out: exact exports, JSON Lines of events, and chat transcripts."""
