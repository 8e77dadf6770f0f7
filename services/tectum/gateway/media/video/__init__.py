"""From a video file, or a list of frames, to the pixels of its units."""
