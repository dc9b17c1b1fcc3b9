"""Set-up, the loop, the step and the optimizer."""
