"""Push notifications: where they may go, and sending them."""
