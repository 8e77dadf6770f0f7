"""What `make race` runs Tectum against. Each peer is set up in a folder, outside .venv."""
