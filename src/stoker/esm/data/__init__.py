"""Reading proteins and their labels."""
