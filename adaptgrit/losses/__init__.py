"""The two objectives, as functions of tensors."""
