// The controls, and the calls to the server.
import { Call } from "./call.js";
import { element } from "./dom.js";
import { drawGraph } from "./graph.js";
import { record } from "./microphone.js";
import { Player } from "./sound.js";
import { Turn, shown } from "./turn.js";

const POLL_MS = 500;
const TASKS = { chat: "Ask", speak: "Read aloud", draw: "Draw", run: "Run" };
const $ = (id) => document.getElementById(id);
const player = new Player(showControls);
let token = sessionStorage.getItem("token") ?? "";
let state, running, sending, finishRecording, call;
let history = [], files = [];

function ask(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  return fetch(`console/${path}`, { ...options, headers });
}

async function refresh() {
  const sent = token, model = $("pipeline").value;
  try {
    const response = await ask(`state?${new URLSearchParams({ model })}`);
    if (sent !== token) return;
    const locked = response.status === 401;
    $("unlock").hidden = !locked;
    $("main").hidden = locked;
    if (locked) call?.hangUp();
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
  const needed = down.filter((s) => !s.standalone), names = (stages) => stages.map((s) => s.name).join(", ");
  if (needed.length) showHealth(`waiting for ${names(needed)}`, false);
  else showHealth(down.length ? `ready, without ${names(down)}` : "ready", true);
  drawGraph($("graph"), state);
  showControls();
}

// A screen reader would announce the same text again.
function write(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function showProblem(message) {
  $("problem").textContent = message;
  $("problem").hidden = false;
}

function showHealth(text, good) {
  write("health", text);
  $("health").className = `badge ${good ? "good" : "bad"}`;
}

function showControls() {
  const task = $("task").value, busy = Boolean(running) || player.playing;
  $("task").hidden = state.tasks.length < 2 || Boolean(call);
  $("attach").hidden = task === "speak" || !state.takes.includes("image");
  $("attach-clip").hidden = Boolean(call) || !["chat", "run"].includes(task) || !state.takes.includes("video");
  $("record").hidden = Boolean(call) || !["chat", "run"].includes(task) || !state.takes.includes("audio");
  $("record").textContent = finishRecording ? "Finish" : "Record";
  $("record").className = finishRecording ? "danger" : "";
  $("call").hidden = !call && (task !== "chat" || !state.call.stages || Boolean(finishRecording));
  $("call").className = call ? "danger" : "";
  write("call", call ? "Hang up" : "Call");
  if (call) write("line", call.status);
  else write("line", (task === "chat" && state.call.advice) || "");
  $("main").className = call ? "calling" : "";
  $("send").hidden = busy;
  $("stop").hidden = !busy;
}

function attach(chosen) {
  files = chosen;
  $("attached").replaceChildren(...files.map((file, index) => {
    const button = element("button", "", shown(file, `Remove this ${file.kind}`));
    button.type = "button";
    button.onclick = () => attach(files.toSpliced(index, 1));
    return button;
  }));
}

function stop() {
  running?.abort();
  call?.interrupt();
  player.stop();
}

function clear() {
  call?.hangUp();
  stop();
  history = [];
  $("hint").hidden = false;
  $("log").replaceChildren($("hint"));
}

function addTurn(turn) {
  $("hint").hidden = true;
  $("log").append(turn.node);
  turn.node.scrollIntoView();
}

function readParams() {
  try {
    return JSON.parse($("params").value.trim() || "{}");
  } catch (error) {
    throw new Error(`The parameters are not JSON: ${error.message}`);
  }
}

function startCall() {
  const params = readParams(), conversation = history;
  if (files.some(({ kind }) => kind === "video") || history.some(({ content }) => clipsIn(content).length)) {
    throw new Error("A call takes no video. Remove it, or start a new conversation.");
  }
  stop();
  call = new Call(state.call.stages, player, {
    add: addTurn,
    change(change) {
      following(change);
      showControls();
    },
    problem: showProblem,
    ended(messages) {
      conversation.push(...messages);
      call = undefined;
      showControls();
    },
  });
  showControls();
  return call.start($("pipeline").value, token, params, Promise.resolve(sending).then(() => conversation));
}

function clipsIn(content) {
  return Array.isArray(content) ? content.filter((part) => part.video_url) : [];
}

function takeInput() {
  const content = files.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
  const text = $("text").value.trim();
  $("text").value = "";
  attach([]);
  return text ? [...content, { type: "text", text }] : content;
}

async function send(recording) {
  const task = $("task").value, text = $("text").value.trim(), model = $("pipeline").value;
  if (!text && !recording && !files.length) return;
  if (call?.over) return;
  if (call) return call.say(text, files, takeInput());
  const params = readParams();
  const turn = new Turn(text, files, Boolean(recording), player), content = takeInput();
  if (recording) content.push({ type: "input_audio", input_audio: { data: recording } });
  const question = { role: "user", content }, conversation = task === "chat" ? history : [];
  stop();
  const mine = (running = new AbortController());
  addTurn(turn);
  showControls();
  const previous = sending;
  let finish;
  sending = new Promise((resolve) => (finish = resolve));
  try {
    // The turn that this one interrupts has yet to join the conversation.
    await previous;
    const body = JSON.stringify({ model, task, params, messages: [...conversation, question] });
    for await (const event of events(await ask("run", { method: "POST", body, signal: mine.signal }))) {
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
      const clips = clipsIn(content);
      if (turn.heard) question.content = clips.length ? [...clips, { type: "text", text: turn.heard }] : turn.heard;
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
      showProblem(error.message);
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
  if (!call) player.wake();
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
on("call", "click", () => (call ? call.hangUp() : startCall()));
for (const [kind, button, input] of [["image", "attach", "file"], ["video", "attach-clip", "clip"]]) {
  on(button, "click", () => $(input).click());
  on(input, "change", async () => {
    const urls = await Promise.all([...$(input).files].map(dataUrl));
    attach([...files, ...urls.map((url) => ({ kind, url }))]);
    $(input).value = "";
  });
}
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
