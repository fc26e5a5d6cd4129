"""What the scripts that prepare data are made of."""
