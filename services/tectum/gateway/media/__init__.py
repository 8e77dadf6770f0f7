"""From the files that clients send to the pictures that a person would see in them."""
