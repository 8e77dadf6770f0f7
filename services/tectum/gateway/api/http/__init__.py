"""What the HTTP APIs share: reading a body, and sending JSON or a stream of events."""
