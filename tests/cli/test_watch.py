"""`tectum watch` as a user runs it, on real sources and real servers."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest

from tectum.runtime.addresses import free_ports
from tests.support.forked import ForkedServer
from tests.support.media import clip, encode, picture
from tests.support.server import TECTUM, eventually
from tests.support.tools import tool
from tests.support.video_files import panning, recording

PASSWORD = "hunter2"


class Command:
    """It keeps its output in files, which can be read while it runs."""

    def __init__(self, folder, grpc_port, source, *flags, stdout=None):
        self._out, self._err = folder / "out", folder / "err"
        words = [source, "What now?", f"--grpc-port={grpc_port}", "--max-tokens=4", *flags]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [TECTUM, "watch", *words],
                stdout=stdout or out,
                stderr=err,
                env=os.environ | {"no_proxy": "127.0.0.1"},
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def answers(self):
        return [json.loads(line) for line in self.stdout.split("\n")[:-1]]

    def until(self, condition):
        eventually(lambda: condition() or self.process.poll() is not None, 60)
        assert condition(), self.stderr

    def until_it_says(self, words):
        self.until(lambda: words in self.stderr)

    def until_another_answer(self):
        count = len(self.answers)
        self.until(lambda: len(self.answers) > count)

    def status(self):
        status = self.process.wait(60)
        assert "Traceback" not in self.stderr
        assert PASSWORD not in self.stderr
        return status

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.status()


@pytest.fixture
def watch(tiny_server, tmp_path_factory):
    commands = []

    def start(*words, grpc_port=tiny_server.grpc_port, **options):
        commands.append(Command(tmp_path_factory.mktemp("watch"), grpc_port, *words, **options))
        return commands[-1]

    yield start
    for command in commands:
        command.process.kill()
        command.process.wait()
        print(command.stdout, command.stderr)  # pytest shows it if the test failed.


@pytest.fixture
def file(tmp_path):
    """Three scenes of half a second each."""
    (path := tmp_path / "12:00.mp4").write_bytes(clip([picture(n) for n in range(3)], rate=8))
    return path


class Camera(BaseHTTPRequestHandler):
    """Serves the server's `files`, and at any other path its `scene` as MJPEG."""

    def do_GET(self):
        self.send_response(200)
        with contextlib.suppress(ConnectionError):
            if (data := self.server.files.get(self.path)) is not None:
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data[: len(data) - self.server.bytes_missing])
                return
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            while not self.server.closing.wait(0.05):
                if scene := self.server.scene:
                    jpeg = encode(scene, "JPEG")
                    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}"
                    self.wfile.write(f"{head}\r\n\r\n".encode() + jpeg + b"\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def camera():
    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        server.files, server.scene, server.closing = {}, picture(0), threading.Event()
        server.bytes_missing = 0
        server.url = f"http://admin:{PASSWORD}@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def put_playlist(camera, count, *, is_finished):
    """Each segment is a scene of its own, and lasts for a second."""
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXT-X-MEDIA-SEQUENCE:0"]
    for n in range(count):
        frames = [np.asarray(picture(n))] * 10
        camera.files[f"/{n}.ts"] = recording("mpegts", "libx264", frames, first=10 * n, bf="0")
        lines += ["#EXTINF:1.0,", f"{n}.ts"]
    if is_finished:
        lines.append("#EXT-X-ENDLIST")
    camera.files["/list.m3u8"] = "\n".join([*lines, ""]).encode()


def test_a_file_ends_after_the_answer_about_its_last_change(watch, file):
    command = watch(file, "--json", "--window-frames=4")
    assert command.status() == 0
    last = command.answers[-1]
    assert (last["time"], last["times"][0], last["usage"]["completion_tokens"]) == (1, 0, 4)


def test_an_answer_follows_the_schema_stays_text_and_is_printed_once(watch, file):
    schema = json.dumps({"const": "a\u009b2Jb"})
    command = watch(file, f"--schema={schema}", "--max-tokens=64", "--only-changes")
    assert command.status() == 0
    (line,) = command.stdout.splitlines()
    assert line.startswith("[0:00:0")
    assert line.endswith('] "a2Jb"')


def test_a_finished_playlist_ends_after_its_last_answer(watch, camera):
    put_playlist(camera, 2, is_finished=True)
    command = watch(f"{camera.url}/list.m3u8", "--json")
    assert command.status() == 0
    assert (len(command.answers[-1]["times"]), command.answers[-1]["time"] >= 1) == (2, True)
    assert "lost" not in command.stderr


def test_a_live_playlist_is_joined_at_its_end_and_followed_until_it_is_finished(watch, camera):
    put_playlist(camera, 4, is_finished=False)
    command = watch(f"{camera.url}/list.m3u8", "--json")
    command.until_another_answer()
    put_playlist(camera, 5, is_finished=True)
    assert command.status() == 0
    assert len(command.answers[-1]["times"]) == 2


def test_a_playlist_that_has_stalled_is_not_played_again(watch, camera):
    put_playlist(camera, 1, is_finished=False)
    command = watch(f"{camera.url}/list.m3u8", "--json", "--source-timeout=2")
    command.until(lambda: command.stderr.count("no frame came") >= 2)
    assert "is back" not in command.stderr
    put_playlist(camera, 2, is_finished=False)
    command.until(lambda: command.answers and len(command.answers[-1]["times"]) == 2)


def test_a_recording_whose_connection_breaks_goes_on_where_it_stopped(watch, camera):
    data = camera.files["/a.mkv"] = recording("matroska", "libx264", panning(30, (320, 240)))
    camera.bytes_missing = len(data) // 2
    command = watch(f"{camera.url}/a.mkv", "--json", "--min-change=0")
    command.until_it_says("trying again")
    camera.bytes_missing = 0
    assert command.status() == 0
    times = command.answers[-1]["times"]
    assert (times, times[-1]) == (sorted(set(times)), 2.5)


def test_mjpeg_is_followed_through_a_stall_until_ctrl_c(watch, camera):
    command = watch(f"{camera.url}/video?password={PASSWORD}", "--json", "--source-timeout=3")
    command.until_another_answer()
    camera.scene = None
    command.until_it_says("no frame came for 3 s")
    camera.scene = picture(1)
    command.until(lambda: len(command.answers[-1]["times"]) == 2)
    assert f"http://127.0.0.1:{camera.server_port} is back" in command.stderr
    assert command.interrupt() == 130


def test_a_closed_pipe_ends_it_quietly(watch, camera):
    command = watch(camera.url, "--every=0.2", stdout=subprocess.PIPE)
    with command.process.stdout as pipe:
        assert pipe.readline().startswith(b"[0:00:")
    assert command.status() == 0
    assert "pipe" not in command.stderr.lower()


def test_what_is_wrong_from_the_start_ends_it_with_the_reason(watch, file, tmp_path):
    (text := tmp_path / "notes.mp4").write_text("This is no video.")
    (unused,) = free_ports(1)
    commands = {
        "is no file or camera": watch(f"admin:{PASSWORD}@127.0.0.1/stream"),
        "Invalid data": watch(text),
        "Connection refused": watch(f"rtsp://admin:{PASSWORD}@127.0.0.1:{unused}/stream"),
        "--fps is 0": watch(file, "--fps=0"),
        "temperature": watch(file, "--temperature=-1"),
        "--max-live-window-frames": watch(file, "--window-frames=100000"),
        "Is `tectum serve` running": watch(file, grpc_port=unused),
    }
    for reason, command in commands.items():
        assert (command.status(), command.stdout) == (1, "")
        assert reason in command.stderr


def test_the_window_is_restored_on_a_restarted_gateway(watch, camera, tiny_vlm):
    ports = free_ports(2)
    with ForkedServer("encoder", tiny_vlm) as encoder, ForkedServer("decode", tiny_vlm) as decode:
        links = [f"--encoder={encoder.address}", f"--decode={decode.address}"]
        with ForkedServer("gateway", tiny_vlm, *links, ports=ports) as gateway:
            gateway.wait_until_ready()
            flags = [camera.url, "--json", "--window-frames=4", "--fps=10"]
            each = watch(*flags, grpc_port=gateway.grpc_port)
            changes = watch(
                *flags, "--only-changes", '--schema={"const": 1}', grpc_port=gateway.grpc_port
            )
            changes.until_another_answer()
            each.until(lambda: each.answers)
            for seed in range(1, 5):  # The fifth scene makes the window drop the first two.
                camera.scene = picture(seed)
                each.until(lambda seed=seed: len(each.answers) > seed)
            window = each.answers[-1]["times"]
            gateway.process.kill()
        each.until_it_says("lost the gateway")
        with ForkedServer("gateway", tiny_vlm, *links, ports=ports) as gateway:
            each.until_it_says("with 3 frames restored")
            changes.until_it_says("frames restored")
            camera.scene = picture(5)
            each.until(lambda: len(each.answers) > 5)
            assert [answer["times"][:-1] for answer in each.answers[5:]] == [window]
            assert (each.interrupt(), changes.interrupt()) == (130, 130)
    assert len(changes.answers) == 1


@contextlib.contextmanager
def rtsp_server(folder, port, scene):
    """mediamtx with a stream of one scene. RTSP over TCP on loopback is its only listener."""
    off = ["api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"]
    config = dict.fromkeys(off, False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "paths": {"camera": {}},
    }
    (folder / "mediamtx.yml").write_text(json.dumps(config))
    words = [tool("mediamtx"), "mediamtx.yml"]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        publisher = threading.Thread(target=publish, args=(port, scene), daemon=True)
        try:
            assert any("[RTSP] listener opened" in line for line in server.stdout)
            publisher.start()
            assert any("is publishing" in line for line in server.stdout)
            yield
        finally:
            server.kill()
    publisher.join()


def publish(port, scene):
    """Until the server is gone."""
    url, options = f"rtsp://127.0.0.1:{port}/camera", {"rtsp_transport": "tcp"}
    with contextlib.suppress(av.FFmpegError), av.open(url, "w", "rtsp", options) as container:
        stream = container.add_stream("libx264", rate=20, options={"g": "5", "tune": "zerolatency"})
        stream.width, stream.height = scene.size
        for number in itertools.count():
            frame = av.VideoFrame.from_image(scene)
            frame.pts = number
            container.mux(stream.encode(frame))
            time.sleep(0.05)


def test_rtsp_is_followed_through_a_restart_of_its_server(watch, tmp_path):
    (port,) = free_ports(1)
    with rtsp_server(tmp_path, port, picture(0)):
        command = watch(f"rtsp://127.0.0.1:{port}/camera", "--json")
        command.until_another_answer()
    command.until_it_says(f"lost rtsp://127.0.0.1:{port}")
    before = command.answers[-1]["times"]
    with rtsp_server(tmp_path, port, picture(1)):
        command.until_it_says("is back")
        command.until(lambda: command.answers[-1]["time"] > before[-1])
        assert command.interrupt() == 130
    assert command.answers[-1]["times"][: len(before)] == before
