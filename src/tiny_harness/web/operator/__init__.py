"""The routes for `[server] operators`. They are loaded only for an agent that has any."""
