"""What any forward and backward pass needs: its rows, random state, loss and gradients."""
