"""What the shims need of PyTorch, whatever their engine. Only a shim imports this package."""
