"""The encoder and decode pods: which there are, and which one gets what."""
