// A file in a message: its tile on the page, and its part in a request.

import { element, fromTemplate } from "./dom.js";
import { fileSize } from "./format.js";

export class Attachment {
  node = fromTemplate("file-template");
  #previewUrl;

  constructor(file, onRemove) {
    this.file = file;
    this.kind = kindOf(file.type);
    this.node.title = file.name;
    this.node.querySelector(".name").textContent = file.name;
    this.node.querySelector(".size").textContent = fileSize(file.size);
    const remove = this.node.querySelector("button");
    remove.ariaLabel = `Remove ${file.name}`;
    remove.addEventListener("click", () => onRemove(this));
    this.node.querySelector("use").setAttribute("href", `page/icons.svg#${this.kind}`);
    if (this.kind !== "document") this.#loadPreview();
  }

  /** The server reads formats that a browser cannot show, such as HEIC. Those keep their icon. */
  #loadPreview() {
    const src = (this.#previewUrl = URL.createObjectURL(this.file));
    const isImage = this.kind === "image";
    const preview = isImage
      ? element("img", { src, alt: "" })
      : element("video", { src, muted: true, playsInline: true, preload: "metadata" });
    const show = () => this.node.querySelector("svg").replaceWith(preview);
    preview.addEventListener(isImage ? "load" : "loadedmetadata", show, { once: true });
  }

  /** A `file` part takes any kind of file, and the server tells the kind from the bytes. */
  async part() {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.addEventListener("loadend", resolve);
      reader.readAsDataURL(this.file);
    });
    // There is no result for a folder, or for a file that is too long to be a string.
    if (!reader.result) throw new Error(`The browser could not read ${this.file.name}.`);
    return { type: "file", file: { file_data: reader.result } };
  }

  discard() {
    this.node.remove();
    URL.revokeObjectURL(this.#previewUrl);
  }
}

function kindOf(type) {
  if (type.startsWith("video/")) return "video";
  // A TIFF has pages, as a PDF does.
  return type.startsWith("image/") && type !== "image/tiff" ? "image" : "document";
}
