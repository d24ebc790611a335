"""What an operator does, for the commands and the routes alike."""
