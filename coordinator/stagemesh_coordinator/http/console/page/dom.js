// Strings only ever become text nodes, so nothing that a model writes can be markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

export function duration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;
}

// No red or amber: those mean trouble and waiting.
const HUES = [200, 262, 158, 312, 226, 95];
const hues = new Map();

// A stage has the same colour in the graph and in every timeline.
export function tint(target, stage) {
  if (!hues.has(stage)) hues.set(stage, HUES[hues.size % HUES.length]);
  target.style.setProperty("--hue", hues.get(stage));
  return target;
}
