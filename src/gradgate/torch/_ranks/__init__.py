"""One norm and one decision for gradients that lie on several ranks."""
