"""Coverage of what recurrent layers do at each step."""
