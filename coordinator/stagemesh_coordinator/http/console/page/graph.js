// The pipeline, with each stage's health and load.
import { element, shape, tint } from "./dom.js";

const WIDTH = 232, HEIGHT = 112, STRIP = 58, INPUT_WIDTH = 64, GAP_X = 56, GAP_Y = 16, ARC = 26;
const RATE_SECONDS = 10;
const samples = [];

export function drawGraph(container, state) {
  const now = performance.now() / 1000;
  if (samples[0]?.pipeline !== state.name) samples.length = 0;
  samples.push({ at: now, pipeline: state.name, stages: new Map(state.stages.map((stage) => [stage.name, stage])) });
  while (samples.length > 2 && now - samples[1].at > RATE_SECONDS) samples.shift();
  const { boxes, width, height } = layOut(state);
  const lines = shape("svg", { width, height, "aria-hidden": true });
  const busy = new Set(state.stages.filter((s) => sum(s, "active_requests")).map((s) => s.name));
  for (const edge of state.edges) {
    const flowing = busy.has(edge.target) && (edge.source === "input" || busy.has(edge.source));
    lines.append(...arrow(boxes.get(edge.source), boxes.get(edge.target), flowing));
  }
  const nodes = [place(element("div", "input", "input"), boxes.get("input"))];
  for (const stage of state.stages) nodes.push(place(card(stage, now), boxes.get(stage.name)));
  container.replaceChildren(element("div", "canvas", lines, ...nodes));
}

// Each stage stands one column after the furthest of its sources. Standalone ones lie below.
function layOut(state) {
  const depth = new Map([["input", 0]]), columns = [["input"]];
  for (const { name } of state.stages.filter((stage) => !stage.standalone)) {
    const sources = state.edges.filter((edge) => edge.target === name);
    depth.set(name, 1 + Math.max(...sources.map((edge) => depth.get(edge.source))));
    (columns[depth.get(name)] ??= []).push(name);
  }
  const skips = state.edges.some((edge) => depth.get(edge.target) - depth.get(edge.source) > 1);
  const rows = Math.max(...columns.map((column) => column.length));
  const top = skips ? ARC : 0, boxes = new Map();
  columns.forEach((names, column) => names.forEach((name, row) => {
    const middle = top + (row + (rows - names.length) / 2) * (HEIGHT + GAP_Y) + HEIGHT / 2;
    const x = column ? INPUT_WIDTH + column * (WIDTH + GAP_X) - WIDTH : 0;
    const [w, h] = column ? [WIDTH, HEIGHT] : [INPUT_WIDTH, 32];
    boxes.set(name, { x, y: middle - h / 2, w, h, middle, column });
  }));
  let width = INPUT_WIDTH + (columns.length - 1) * (WIDTH + GAP_X), y = top + rows * (HEIGHT + GAP_Y);
  for (const { name } of state.stages.filter((stage) => stage.standalone)) {
    const box = { x: INPUT_WIDTH + GAP_X, y, w: 2 * WIDTH + GAP_X, h: STRIP };
    boxes.set(name, box);
    width = Math.max(width, box.x + box.w);
    y += STRIP + GAP_Y;
  }
  return { boxes, width, height: y - GAP_Y };
}

function arrow(from, to, flowing) {
  const x1 = from.x + from.w, x2 = to.x - 7, half = GAP_X / 2;
  let y = to.middle, d = `M${x1} ${from.middle} C${x1 + half} ${from.middle} `;
  if (to.column - from.column === 1) {
    d += `${x2 - half} ${y} ${x2} ${y}`;
  } else {
    // Over the top of the stages in between.
    y -= HEIGHT / 4;
    d += `${x1 + 8} 8 ${x1 + GAP_X} 8 H${to.x - GAP_X} C${x2 - 16} 8 ${x2 - 32} ${y} ${x2} ${y}`;
  }
  const className = flowing ? "flowing" : "";
  return [
    shape("path", { d, class: `edge ${className}` }),
    shape("path", { d: `M${x2} ${y - 4} l7 4 l-7 4 z`, class: `head ${className}` }),
  ];
}

function card(stage, now) {
  const first = samples[0], before = first.stages.get(stage.name) ?? stage;
  const rate = (key) => Math.max(0, stage[key] - before[key]) / Math.max(now - first.at, 1);
  const waiting = sum(stage, "waiting_requests");
  const ready = stage.replicas.filter((replica) => replica.state === "ready").length;
  const dots = stage.replicas.slice(0, 6).map((replica) => {
    const dot = element("i", `dot ${replica.state}`);
    dot.title = `${replica.address}: ${replica.state} ${replica.detail}`.trim();
    return dot;
  });
  const figure = (label, value) => element("div", label.replace("/", "-"), element("b", "", value), label);
  const runs = element("span", "model", stage.runs.split("/").filter(Boolean).pop() ?? "");
  runs.title = stage.runs;
  const made = element("div", `stage card${ready ? "" : " down"}`,
    element("div", "title", element("strong", "", stage.name),
      element("span", "replicas", ...dots, ` ${ready}/${stage.replicas.length} ready`)),
    element("div", "runs", runs, ...(stage.output ? [element("span", "badge", stage.output)] : [])),
    element("div", "figures",
      figure("running", sum(stage, "active_requests") - waiting), figure("queued", waiting),
      figure("req/s", rate("requests").toFixed(1)), figure("tok/s", Math.round(rate("tokens")))));
  made.classList.toggle("standalone", stage.standalone);
  made.dataset.stage = stage.name;
  return tint(made, stage.name);
}

function sum(stage, key) {
  return stage.replicas.reduce((total, replica) => total + replica[key], 0);
}

function place(node, { x, y, w, h }) {
  Object.assign(node.style, { left: `${x}px`, top: `${y}px`, width: `${w}px`, height: `${h}px` });
  return node;
}
