// The controls, and the calls to the server.
import { element } from "./dom.js";
import { drawGraph } from "./graph.js";
import { Player, record } from "./sound.js";
import { Turn, picture } from "./turn.js";

const POLL_MS = 500;
const TASKS = { chat: "Ask", speak: "Read aloud", draw: "Draw", run: "Run" };
const $ = (id) => document.getElementById(id);
const player = new Player(showControls);
let token = sessionStorage.getItem("token") ?? "";
let state, running, sending, finishRecording;
let history = [], images = [];

function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  return fetch(`console/${path}`, { ...options, headers });
}

async function refresh() {
  const sent = token, model = $("pipeline").value;
  try {
    const response = await call(`state?${new URLSearchParams({ model })}`);
    if (sent !== token) return;
    const locked = response.status === 401;
    $("unlock").hidden = !locked;
    $("main").hidden = locked;
    if (locked && token) $("token-label").textContent = "That token was refused.";
    if (locked) return showHealth("locked", false);
    const body = await response.json();
    if (model !== $("pipeline").value) return;
    if (!response.ok) return showHealth(body.error.message, false);
    showState(body);
  } catch {
    showHealth("unreachable", false);
  }
}

function showState(next) {
  if (String(next.tasks) !== String(state?.tasks)) {
    $("task").replaceChildren(...next.tasks.map((task) => new Option(TASKS[task], task)));
  }
  if (String(next.pipelines) !== String(state?.pipelines)) {
    $("pipeline").replaceChildren(...next.pipelines.map((name) => new Option(name, name)));
    $("pipeline").value = next.name;
  }
  state = next;
  $("pipeline").hidden = state.pipelines.length < 2;
  $("name").hidden = !$("pipeline").hidden;
  $("name").textContent = state.name;
  document.title = `${state.name} · stagemesh`;
  $("params").placeholder = `{"${state.stages[0].name}": {"name": "value"}}`;
  const down = state.stages.filter((s) => !s.replicas.some((each) => each.state === "ready"));
  showHealth(down.length ? `waiting for ${down.map((s) => s.name).join(", ")}` : "ready", !down.length);
  drawGraph($("graph"), state);
  showControls();
}

function showHealth(text, good) {
  if ($("health").textContent !== text) $("health").textContent = text;
  $("health").className = `badge ${good ? "good" : "bad"}`;
}

function showControls() {
  const task = $("task").value, busy = Boolean(running) || player.playing;
  $("task").hidden = state.tasks.length < 2;
  $("attach").hidden = task === "speak" || !state.takes.includes("image");
  $("record").hidden = !["chat", "run"].includes(task) || !state.takes.includes("audio");
  $("record").textContent = finishRecording ? "Finish" : "Record";
  $("record").className = finishRecording ? "danger" : "";
  $("send").hidden = busy;
  $("stop").hidden = !busy;
}

function attach(urls) {
  images = urls;
  $("attached").replaceChildren(...images.map((url, index) => {
    const button = element("button", "", picture(url, "Remove this image"));
    button.type = "button";
    button.onclick = () => attach(images.toSpliced(index, 1));
    return button;
  }));
}

function stop() {
  running?.abort();
  player.stop();
}

function clear() {
  stop();
  history = [];
  $("hint").hidden = false;
  $("log").replaceChildren($("hint"));
}

async function send(recording) {
  const task = $("task").value, text = $("text").value.trim(), model = $("pipeline").value;
  if (!text && !recording && !images.length) return;
  let params;
  try {
    params = JSON.parse($("params").value.trim() || "{}");
  } catch (error) {
    throw new Error(`The parameters are not JSON: ${error.message}`);
  }
  const content = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) content.push({ type: "text", text });
  if (recording) content.push({ type: "input_audio", input_audio: { data: recording } });
  const question = { role: "user", content }, conversation = task === "chat" ? history : [];
  const turn = new Turn(text, images, Boolean(recording), player);
  stop();
  const mine = (running = new AbortController());
  $("text").value = "";
  $("hint").hidden = true;
  attach([]);
  $("log").append(turn.node);
  turn.node.scrollIntoView();
  showControls();
  const previous = sending;
  let finish;
  sending = new Promise((resolve) => (finish = resolve));
  try {
    // The turn that this one interrupts has yet to join the conversation.
    await previous;
    const body = JSON.stringify({ model, task, params, messages: [...conversation, question] });
    for await (const event of events(await call("run", { method: "POST", body, signal: mine.signal }))) {
      if (event.error) throw new Error(event.error.message);
      following(() => turn.show(event));
    }
    if (!turn.complete) throw new Error("The connection closed before the end.");
    following(() => turn.end("done"));
  } catch (error) {
    following(() => (mine.signal.aborted ? turn.end("stopped") : turn.end("failed", error.message)));
    mine.abort();
  } finally {
    if (turn.answer) {
      if (turn.heard) question.content = turn.heard;
      conversation.push(question, { role: "assistant", content: turn.answer });
    }
    finish();
  }
  if (running === mine) running = undefined;
  showControls();
}

async function* events(response) {
  if (!response.ok) return yield await response.json();
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line.slice("data: ".length));
  }
}

// Keeps the newest output in view, unless the reader has scrolled away from it.
function following(change) {
  const log = $("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

function on(id, type, action) {
  $(id).addEventListener(type, async (event) => {
    if (type === "submit") event.preventDefault();
    $("problem").hidden = true;
    try {
      await action(event);
    } catch (error) {
      $("problem").textContent = error.message;
      $("problem").hidden = false;
    }
  });
}

on("unlock", "submit", () => {
  // A header cannot carry other characters, and no token has them.
  token = $("token").value.trim().replace(/[^ -~]/g, "?");
  sessionStorage.setItem("token", token);
  return refresh();
});
on("composer", "submit", () => {
  player.wake();
  return send();
});
on("text", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
on("record", "click", async () => {
  const finish = finishRecording;
  player.wake();
  if (!finish) stop();
  $("record").disabled = !finish;
  try {
    finishRecording = finish ? undefined : await record();
  } finally {
    $("record").disabled = false;
  }
  showControls();
  if (finish) await send((await dataUrl(await finish())).split(",")[1]);
});
on("attach", "click", () => $("file").click());
on("file", "change", async () => {
  attach([...images, ...(await Promise.all([...$("file").files].map(dataUrl)))]);
  $("file").value = "";
});
on("task", "change", showControls);
on("stop", "click", stop);
on("clear", "click", clear);
on("pipeline", "change", () => {
  clear();
  attach([]);
  $("params").value = "";
  return refresh();
});

for (;;) {
  if (!document.hidden && $("unlock").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
