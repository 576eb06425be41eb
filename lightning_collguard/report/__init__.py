"""Pure renderers, and the writers for files, the terminal and TensorBoard."""
