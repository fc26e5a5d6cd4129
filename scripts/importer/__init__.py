"""What import_torch.py is made of."""
