"""Principal oscillation patterns."""
