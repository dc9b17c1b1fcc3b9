"""The measurements behind the defaults of `train`."""
