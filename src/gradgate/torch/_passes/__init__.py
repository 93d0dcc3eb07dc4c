"""What a gate, explain and the checker need around any forward and backward pass."""
