"""What is found out about a row once it is at fault."""
