"""The `Objective` interface, the contrastive and SFT objectives, and their micro-batching and evaluation."""
