"""What is trained for: the `Objective` interface, the contrastive and SFT objectives, and their micro-batching."""
