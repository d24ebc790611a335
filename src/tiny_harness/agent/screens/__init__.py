"""Screens: plugins' hooks that check what people say to an agent, and what it says to them."""
