"""Log lines that say which process wrote them, since `serve` shows three in one terminal."""

import logging


def configure_logging(name: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {name:8}%(message)s", datefmt="%H:%M:%S", force=True
    )
    logging.getLogger("tectum").setLevel(level.upper())
