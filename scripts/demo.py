"""`make run`: start a server, ask it about a picture, and keep serving."""

import mimetypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from tectum.cli.flags import read_settings
from tectum.cli.main import build_parser
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import family_of
from tectum.runtime.addresses import join_address, reachable_host
from tectum.runtime.errors import StartupError
from tectum.runtime.http_get import http_get

TECTUM = [sys.executable, "-m", "tectum"]

HOW_TO_CONNECT = """
Tectum is serving {model}. Ctrl-C stops it. From another terminal:

  .venv/bin/tectum chat --image photo.jpg "What is this?"

  curl http://{http}/v1/chat/completions -H 'Content-Type: application/json' \\
    -d '{{"messages": [{{"role": "user", "content": "What is the capital of France?"}}]}}'

OpenAI clients take the base URL http://{http}/v1, and gRPC is at {grpc}.
"""


def draw_picture(folder: Path) -> Path:
    picture = Image.new("RGB", (800, 400), "white")
    canvas = ImageDraw.Draw(picture)
    canvas.ellipse((80, 70, 340, 330), fill="red")
    canvas.rectangle((460, 70, 720, 330), fill="blue")
    path = folder / "shapes.png"
    picture.save(path)
    return path


def ask(model: str, media: str, folder: Path) -> None:
    question = "What is the capital of France?"
    about = ""
    flags = []
    if media:
        is_video = (mimetypes.guess_type(media)[0] or "").startswith("video")
        question = "Describe it briefly."
        about = f" about {media}"
        flags = [f"--{'video' if is_video else 'image'}={media}"]
    elif family_of(Checkpoint.find(model, with_weights=False)).takes_media:
        question = "What shapes are in this picture, and what colors are they?"
        about = " about a drawing of a red circle and a blue square"
        flags = [f"--image={draw_picture(folder)}"]
    question = os.environ.get("QUESTION") or question
    print(f"\nAsking{about}: {question}\n", flush=True)
    subprocess.run([*TECTUM, "chat", "--max-tokens=100", *flags, "--", question], check=False)


def main() -> int:
    model = sys.argv[1]
    media = os.environ.get("MEDIA", "")
    if media and not Path(media).expanduser().is_file():
        sys.exit(f"MEDIA={media} is not a file")
    settings = read_settings(build_parser().parse_args(["serve", model]))
    host = reachable_host(settings.host)
    http = join_address(host, settings.port)
    grpc = join_address(host, settings.grpc_port)
    if http_get(http, "/healthz"):
        sys.exit(f"a server is already at {http}; stop it, or set TECTUM_PORT and TECTUM_GRPC_PORT")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = subprocess.Popen([*TECTUM, "serve", model])
    try:
        while server.poll() is None and not http_get(http, "/readyz"):
            time.sleep(0.2)
        if server.poll() is None:
            with tempfile.TemporaryDirectory() as folder:
                ask(model, media, Path(folder))
            print(HOW_TO_CONNECT.format(model=model, http=http, grpc=grpc), flush=True)
            if not settings.disable_page:
                print(f"Chat and a live view are in your browser, at http://{http}/\n", flush=True)
        return server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        sys.exit(str(error))
