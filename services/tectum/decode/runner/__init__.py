"""Third stage: a step's forward pass, on one rank or several."""
