"""The agents that this one delegates to, as an A2A client sees them."""
