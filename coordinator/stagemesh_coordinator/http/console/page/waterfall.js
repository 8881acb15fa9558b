// Where one request's time went.
import { duration, element, tint } from "./dom.js";

const MAX_TICKS = 120;

// `arrivals` has the times of each stage's chunks. The summaries come only with the end.
export function drawWaterfall(container, arrivals, summaries, total) {
  const spans = [];
  let offset = total - summaries.reduce((sum, summary) => sum + summary.duration_seconds, 0);
  for (const summary of summaries) {
    for (const stage of summary.stages.filter((each) => "start_seconds" in each)) {
      const start = offset + stage.start_seconds, end = start + stage.duration_seconds;
      const first = start + (stage.first_chunk_seconds ?? stage.duration_seconds);
      const queued = Math.min(start + stage.queue_seconds, first);
      spans.push({ name: stage.stage, start, queued, first, end, tokens: +stage.output_tokens });
    }
    offset += summary.duration_seconds;
  }
  if (!summaries.length) {
    for (const [name, times] of arrivals) {
      spans.push({ name, start: times[0], queued: times[0], first: times[0], end: times.at(-1) });
    }
  }
  const at = (className, from, to) => {
    const made = element("i", className);
    made.style.left = `${(100 * from) / total}%`;
    if (to !== undefined) made.style.width = `${(100 * (to - from)) / total}%`;
    return made;
  };
  const rows = spans.map(({ name, start, queued, first, end, tokens }) => {
    const times = (arrivals.get(name) ?? []).filter((time) => time >= start);
    const ticks = times.filter((_, index) => index % Math.ceil(times.length / MAX_TICKS) === 0);
    const track = element("div", "track", at("queue", start, queued), at("lead", queued, first),
      at("flow", first, end), ...ticks.map((time) => at("tick", time)));
    track.title = `began at ${duration(start)}, queued for ${duration(queued - start)}, ` +
      `first chunk at ${duration(first)}, ended at ${duration(end)}` +
      (tokens ? `, ${tokens} tokens` : "");
    const cells = [first, end].map((time) => element("span", "time", duration(time)));
    return tint(element("div", "span", element("span", "label", name), track, ...cells), name);
  });
  const key = (className, text) => element("span", "", element("i", className), text);
  const legend = element("div", "legend", key("queue", "queued"), key("lead", "working"),
    key("flow", "streaming"));
  const heads = ["first", summaries.length ? "done" : "latest"].map((text) => element("span", "time", text));
  const axis = element("div", "axis", element("span", "", "0"), element("span", "", duration(total)));
  const head = element("div", "heads", element("span"), axis, ...heads);
  container.replaceChildren(...(rows.length ? [head, ...rows, legend] : []));
}
