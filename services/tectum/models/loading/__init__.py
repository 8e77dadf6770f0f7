"""From a checkpoint's files to weights on a device."""
