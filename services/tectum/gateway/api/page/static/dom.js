// Building elements. Strings only ever become text nodes here, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
