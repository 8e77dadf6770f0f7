// The camera and the screen, as sources of frames.

import { element } from "./dom.js";

const JPEG_QUALITY = 0.85;

export const CAMERA = {
  name: "camera",
  method: "getUserMedia",
  constraints: { video: { width: 1280, height: 720, facingMode: "environment" } },
  longestSide: 640, // A little over the 512 pixels of low detail.
  start: { window_frames: 8 },
};

export const SCREEN = {
  name: "screen",
  method: "getDisplayMedia",
  constraints: { video: true },
  longestSide: 1920,
  // A screen's text is legible only in high detail, where each frame takes many more tokens.
  start: { window_frames: 4, detail: "high" },
};

export const isOffered = (source) => Boolean(navigator.mediaDevices?.[source.method]);

export async function openStream(source) {
  try {
    return await navigator.mediaDevices[source.method](source.constraints);
  } catch (error) {
    const causes = {
      NotAllowedError: `The browser was not allowed to use the ${source.name}.`,
      NotFoundError: `The browser found no ${source.name}.`,
      NotReadableError: `The ${source.name} cannot be read. Another program may be using it.`,
    };
    throw new Error(causes[error.name] ?? `The ${source.name} did not start: ${error.message}`);
  }
}

const canvas = element("canvas", {});

/** What `video` shows now, as a JPEG; or null while it has no picture. */
export function grabFrame(video, { longestSide }) {
  const scale = Math.min(1, longestSide / Math.max(video.videoWidth, video.videoHeight));
  canvas.width = Math.round(video.videoWidth * scale);
  canvas.height = Math.round(video.videoHeight * scale);
  canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", JPEG_QUALITY));
}
