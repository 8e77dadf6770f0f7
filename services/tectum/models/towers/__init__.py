"""Vision towers that several families share, each with its planner. None knows who uses it."""
