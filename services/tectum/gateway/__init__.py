"""The gateway: both public APIs, validation, media and routing. It imports no torch."""
