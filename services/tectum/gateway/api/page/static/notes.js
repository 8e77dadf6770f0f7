// What the model did not see as it was sent, or did not finish, in words.

import { count } from "./format.js";

/** `attachments` are those of the whole conversation, in order. */
export function notesOn(usage, finishReason, attachments = []) {
  const details = usage?.prompt_tokens_details ?? {};
  const itemName = itemNamer(attachments);
  const videos = attachments.filter(({ kind }) => kind === "video");
  const notes = [];

  details.video_frames?.forEach((used, index, all) => {
    // The server goes by a file's bytes, and may find videos that their types did not announce.
    const name = videos.length === all.length ? videos[index].file.name : `Video ${index + 1}`;
    const lost = details.unreadable_video_frames?.[index];
    const damage = lost ? `, and ${count(lost, "frame")} could not be read` : "";
    notes.push(`${name}: the model saw ${count(used, "frame")}${damage}.`);
  });
  for (const index of details.scaled_media ?? []) {
    notes.push(`${itemName(index)}: scaled down to fit the server's limits.`);
  }
  for (const index of details.animated_images ?? []) {
    notes.push(`${itemName(index)}: an animation, of which the model saw only the first frame.`);
  }
  if (finishReason === "length") notes.push("The answer was cut off at the limit on tokens.");
  return notes;
}

/**
 * The server numbers images, videos and pages together. The page does not know how many pages a
 * document has, so from the first document on it can give only the number.
 */
function itemNamer(attachments) {
  const firstDocument = attachments.findIndex(({ kind }) => kind === "document");
  const known = firstDocument < 0 ? attachments : attachments.slice(0, firstDocument);
  return (index) => known[index]?.file.name ?? `Page or picture ${index + 1}`;
}
