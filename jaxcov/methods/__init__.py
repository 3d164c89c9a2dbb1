"""Published methods, each a choice of parts and their settings."""
