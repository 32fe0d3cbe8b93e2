"""What agent-spend costs the program that it meters."""
