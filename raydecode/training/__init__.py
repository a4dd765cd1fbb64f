"""What a trainer needs: epochs, resume states, batches and a dataset for PyTorch's DataLoader."""
