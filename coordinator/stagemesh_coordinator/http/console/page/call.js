// A live conversation, over the Realtime API.
import { RATE, listen, withoutHeader } from "./microphone.js";
import { Turn } from "./turn.js";

// About 20 s of sound.
const MOST_UNSENT = 1_300_000;
const LAST_WORDS_MS = 1000;
const TOO_BIG = 1009;
const OUTCOMES = { completed: "done", incomplete: "cut short", cancelled: "interrupted" };

export class Call {
  #socket;
  #stopListening;
  // A turn with what the call knows of it, by the id of its question, of its response and of its answer.
  #exchanges = new Map();
  #lastAsked;
  // The answers of which the server has yet to say how much it kept.
  #retrieving = new Set();
  // The events that wait for the session.
  #queue = [];
  #unsentSound = 0;
  #connected = false;
  #over = false;
  #problem = "";

  // `stages` names who hears, answers and speaks. `view` has add, change, problem and ended.
  constructor(stages, player, view) {
    Object.assign(this, { stages, player, view });
  }

  get status() {
    if (this.#over) return "Hanging up.";
    if (!this.#stopListening) return "Waiting for the microphone.";
    return this.#connected ? "The microphone is open. Speak at any time." : "Connecting.";
  }

  get over() {
    return this.#over;
  }

  // It goes on from the promised `history`, which has messages as a chat completion takes them.
  async start(model, token, params, history) {
    // A model that hears for itself writes down the caller's words only if it is asked to.
    const session = { type: "realtime", audio: { input: { transcription: {} } }, params };
    this.player.wake(RATE);
    this.#send("session.update", { event_id: "setup", session });
    try {
      for (const message of await history) this.#send("conversation.item.create", { item: itemOf(message) });
      if (this.#over) return;
      const lost = () => this.hangUp("The microphone was disconnected.");
      const stop = await listen((audio) => this.#append(audio), lost);
      if (this.#over) return stop();
      this.#stopListening = stop;
      const url = new URL(`v1/realtime?${new URLSearchParams({ model })}`, location.href.replace("http", "ws"));
      this.#socket = new WebSocket(url, ["realtime", ...(token ? [keyProtocol(token)] : [])]);
    } catch (error) {
      return this.hangUp(error.message);
    }
    this.#socket.onmessage = ({ data }) => this.view.change(() => this.#receive(JSON.parse(data)));
    this.#socket.onclose = ({ code, reason }) => {
      const lost = this.#connected ? "the connection to the server was lost" : "the server could not be reached";
      const why = code === TOO_BIG ? "a message was too large" : this.#problem || reason || lost;
      this.hangUp(`The call ended: ${why}`);
      this.#finish();
    };
  }

  // A typed message interrupts, as a spoken one does.
  say(text, files, content) {
    const id = `typed_${this.#exchanges.size}`, exchange = this.#open(id, new Turn(text, files, false, this.player));
    exchange.typed = content;
    this.interrupt();
    this.#send("conversation.item.create", { event_id: id, item: { id, ...itemOf({ role: "user", content }) } });
  }

  interrupt() {
    this.#send("response.cancel");
    this.#silence();
  }

  hangUp(problem) {
    if (this.#over) return;
    this.#over = true;
    this.#stopListening?.();
    this.#silence();
    for (const { turn } of this.#all) if (!turn.outcome) turn.end("stopped");
    if (problem) this.view.problem(problem);
    if (this.#retrieving.size) setTimeout(() => this.#finish(), LAST_WORDS_MS);
    else this.#finish();
  }

  #finish() {
    const view = this.view;
    if (this.#socket) this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket?.close(1000);
    this.view = undefined;
    // As outside a call, a question that only failed is forgotten, since it could fail all the later ones.
    const kept = this.#all.filter(({ turn }) => turn.answer || !["refused", "failed"].includes(turn.outcome));
    view?.ended(kept.flatMap(({ turn, typed }) => [
      ...(turn.heard || typed ? [{ role: "user", content: typed ?? turn.heard }] : []),
      ...(turn.answer ? [{ role: "assistant", content: turn.answer }] : []),
    ]));
  }

  get #all() {
    return [...new Set(this.#exchanges.values())];
  }

  #send(type, fields) {
    const text = JSON.stringify({ type, ...fields });
    if (!this.#connected) this.#queue.push(text);
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(text);
  }

  #append(audio) {
    if (this.#over) return;
    // What is unsent may be a picture, so only the sound behind it counts.
    const unsent = this.#connected ? this.#socket.bufferedAmount : Infinity;
    this.#unsentSound = Math.min(unsent, this.#unsentSound + audio.length);
    if (this.#unsentSound > MOST_UNSENT) return this.hangUp("The call ended: the server takes no sound.");
    this.#send("input_audio_buffer.append", { audio });
  }

  #open(id, turn) {
    const exchange = { turn, began: performance.now() };
    this.#exchanges.set(id, exchange);
    this.view.add(turn);
    return exchange;
  }

  #receive(event) {
    const { type, item, response } = event;
    const exchange = this.#exchanges.get(event.response_id ?? event.item_id ?? response?.id ?? item?.id);
    const show = (part, more) => {
      const at = (performance.now() - exchange.began) / 1000;
      exchange.turn.show({ source: this.stages[part], part, at, ...more });
    };
    if (type === "error") return this.#fail(event.error);
    if (type === "conversation.item.retrieved") {
      exchange.turn.keep(item.content[0]?.transcript ?? "");
      return this.#retrieved(item.id);
    }
    if (this.#over) return;
    this.#problem = "";
    // It may be about a message from before the call.
    if (type.startsWith("conversation.") && !exchange) return;
    switch (type) {
      case "session.created":
        for (const text of this.#queue.splice(0)) this.#socket.send(text);
        this.#connected = true;
        break;
      case "input_audio_buffer.speech_started":
        this.#silence();
        this.#open(event.item_id, new Turn("…", [], true, this.player)).turn.status.textContent = "listening";
        break;
      case "input_audio_buffer.speech_stopped":
        exchange.began = performance.now();
        exchange.turn.status.textContent = "working";
        break;
      case "conversation.item.added":
        if (item.role !== "user") break;
        if (this.#lastAsked && !this.#lastAsked.answered) this.#lastAsked.turn.end("answered with the next");
        this.#lastAsked = exchange;
        // Only now, or a message that is refused would have the one before it answered again.
        if (exchange.typed) {
          this.interrupt();
          this.#send("response.create");
        }
        break;
      case "conversation.item.input_audio_transcription.completed":
        exchange.turn.words.textContent = "(no words)";
        show("heard", { text: event.transcript });
        break;
      case "conversation.item.input_audio_transcription.failed":
        exchange.turn.words.textContent = `(not transcribed: ${event.error.message})`;
        break;
      case "response.created":
        if (!this.#lastAsked || this.#lastAsked.answered) {
          this.#lastAsked = this.#open(response.id, new Turn("", [], false, this.player));
        }
        this.#exchanges.set(response.id, Object.assign(this.#lastAsked, { answered: true }));
        break;
      case "response.content_part.added":
        if (event.part.type === "audio") this.#exchanges.set((exchange.speech = event.item_id), exchange);
        if (exchange.isCut) this.#truncate(exchange);
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        if (!(exchange.isCut && exchange.speech)) show("answer", { text: event.delta });
        break;
      case "response.output_audio.delta":
        if (!exchange.isCut) show("speech", { audio: { pcm: event.delta, rate: RATE } });
        break;
      case "response.done":
        if (response.status === "cancelled") this.#cut(exchange);
        if (response.status === "failed") {
          exchange.turn.end("failed", response.status_details.error.message);
          if (exchange.speech) this.#retrieve(exchange.speech);
        } else if (!exchange.isCut) exchange.turn.end(OUTCOMES[response.status]);
    }
  }

  #fail({ code, message, event_id: id }) {
    if (code === "response_cancel_not_active" || this.#retrieved(id)) return;
    if (id === "setup") return this.hangUp(`The call ended: ${message}`);
    if (this.#exchanges.get(id)?.typed) return this.#exchanges.get(id).turn.end("refused", message);
    // If the server hangs up next, this was why.
    this.view.problem((this.#problem = message));
  }

  // Sound comes faster than it plays, so an answer that is done may be cut as well.
  #silence() {
    for (const exchange of this.#all) {
      const { answered, turn } = exchange;
      if (answered && (!turn.outcome || turn.playing)) this.#cut(exchange);
    }
  }

  #cut(exchange) {
    if (exchange.isCut) return;
    exchange.isCut = true;
    exchange.ms = Math.floor(exchange.turn.silence() * 1000);
    if (exchange.turn.outcome !== "failed") exchange.turn.end(this.#over ? "stopped" : "interrupted");
    this.#truncate(exchange);
  }

  #truncate({ speech, ms }) {
    if (!speech) return;
    this.#send("conversation.item.truncate", { item_id: speech, content_index: 0, audio_end_ms: ms });
    this.#retrieve(speech);
  }

  // Only the server knows which words that much sound has.
  #retrieve(id) {
    this.#retrieving.add(id);
    this.#send("conversation.item.retrieve", { event_id: id, item_id: id });
  }

  #retrieved(id) {
    const wasAsked = this.#retrieving.delete(id);
    if (this.#over && !this.#retrieving.size) this.#finish();
    return wasAsked;
  }
}

// A browser cannot set a WebSocket's headers, and a subprotocol cannot have every character.
function keyProtocol(token) {
  return `openai-insecure-api-key.${token.replace(/[^\w.~-]/g, (c) => `%${c.charCodeAt(0).toString(16)}`)}`;
}

function itemOf({ role, content }) {
  const parts = typeof content === "string" ? [{ text: content }] : content;
  return { type: "message", role, content: parts.map(({ text, image_url: image, input_audio: audio }) => {
    if (image) return { type: "input_image", image_url: image.url };
    if (audio) return { type: "input_audio", audio: withoutHeader(audio.data) };
    return { type: role === "user" ? "input_text" : "output_text", text };
  }) };
}
