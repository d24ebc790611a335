"""Playing recorded cases against today's instructions and model."""
