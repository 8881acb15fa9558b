// One request on the page: what was asked, what came back, and its timeline.
import { duration, element, tint } from "./dom.js";
import { drawWaterfall } from "./waterfall.js";

export class Turn {
  heard = "";
  answer = "";
  #blocks = new Map();
  #arrivals = new Map();
  #summaries = [];
  #cut = new Set();
  #total = 0;
  #sounds = [];
  #pieces = [];
  #frame = 0;

  constructor(text, files, spoken, player) {
    this.player = player;
    this.words = element("p", "", text || (spoken ? "(a recording)" : ""));
    this.question = element("div", `question${spoken ? " spoken" : ""}`,
      ...files.map((file) => shown(file, `An attached ${file.kind}`)), this.words);
    this.output = element("div", "output");
    this.status = element("span", "status", "working");
    this.footer = element("footer", "", this.status);
    this.waterfall = element("div", "waterfall");
    const talk = element("div", "talk", this.question, this.output, this.footer);
    this.node = element("article", "card", talk, this.waterfall);
  }

  show(event) {
    this.#total = event.at;
    if (event.summaries) {
      this.#summaries = event.summaries;
      return;
    }
    const { source, part, text, reasoning, audio, image, video, data, progress, preview, cut } = event;
    if (text || reasoning || audio || image || video || data || progress) {
      if (!this.#arrivals.has(source)) this.#arrivals.set(source, []);
      this.#arrivals.get(source).push(event.at);
    }
    if (reasoning) this.#block(source, "reasoning").append(reasoning);
    if (part === "heard") {
      if (text) this.words.textContent = this.heard += text;
    } else if (text && (part || !(audio || this.#sounds.length))) {
      this.#block(source, "text").append(text);
      if (part) this.answer += text;
    }
    if (data && !part) this.#block(source, "data").append(`${data}\n`);
    if (cut) this.#cut.add(source);
    if (progress) this.#showProgress(source, progress, preview);
    for (const [kind, url] of Object.entries({ image, video })) {
      if (!url) continue;
      // A result that had steps is one of several. Any other takes the place of its draft.
      const hadSteps = this.#dropBlock(source, "progress"), block = this.#block(source, kind);
      block[hadSteps ? "append" : "replaceChildren"](shown({ kind, url }, `From ${source}`, true));
    }
    if (audio) {
      this.#sounds.push(this.player.decode(audio));
      this.firstSound ??= event.at;
      this.#pieces.push(this.player.play(this.#sounds.at(-1)));
    }
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  get complete() {
    return this.#summaries.length > 0;
  }

  get outcome() {
    return this.node.dataset.outcome;
  }

  get playing() {
    return this.#pieces.some((piece) => piece.isLeft());
  }

  // Gives the seconds that were played.
  silence() {
    return this.#pieces.reduce((sum, piece) => sum + piece.stop(), 0);
  }

  // The conversation keeps only this start of the answer, and the rest is struck out.
  keep(heard) {
    const block = this.output.querySelector(".text");
    const unheard = block?.textContent.slice(heard.length);
    this.answer = heard;
    if (unheard?.trim()) block.replaceChildren(heard, element("del", "unheard", unheard));
  }

  end(outcome, message) {
    if (outcome === "done" && this.#cut.size) {
      outcome = "cut short";
      message = `The output of ${[...this.#cut].join(" and ")} reached a limit, and is not whole.`;
    }
    this.node.dataset.outcome = outcome;
    if (message) this.output.append(element("p", "error", message));
    const notes = [outcome === "done" ? `done in ${duration(this.#total)}` : outcome];
    if (this.#sounds.length) {
      notes.push(`first sound at ${duration(this.firstSound)}`);
      const seconds = this.#sounds.reduce((sum, sound) => sum + sound.duration, 0);
      const replay = element("button", "replay", `Replay ${seconds.toFixed(1)} s`);
      replay.onclick = () => {
        this.player.stop();
        this.#sounds.forEach((sound) => this.player.play(sound));
      };
      this.footer.replaceChildren(replay, this.status);
    }
    this.status.textContent = notes.join(" · ");
    this.#draw();
  }

  #draw() {
    this.#frame = 0;
    drawWaterfall(this.waterfall, this.#arrivals, this.#summaries, this.#total);
  }

  #showProgress(source, progress, preview) {
    const block = this.#block(source, "progress");
    const picture = preview ? shown({ kind: "image", url: preview }, "A preview") : block.querySelector("img");
    block.replaceChildren(progress, picture ?? "");
  }

  // With its label. Says whether there was one.
  #dropBlock(source, kind) {
    const key = `${kind} ${source}`, block = this.#blocks.get(key);
    block?.previousSibling.remove();
    block?.remove();
    return this.#blocks.delete(key);
  }

  #block(source, kind) {
    const key = `${kind} ${source}`;
    if (!this.#blocks.has(key)) {
      const label = element("span", "label", kind === "reasoning" ? `${source}, reasoning` : source);
      this.#blocks.set(key, element("p", kind));
      this.output.append(tint(label, source), this.#blocks.get(key));
    }
    return this.#blocks.get(key);
  }
}

// A file's `kind` is "image" or "video".
export function shown({ kind, url: src }, alt, controls = false) {
  if (kind === "image") return Object.assign(element("img"), { src, alt });
  return Object.assign(element("video"), { src, ariaLabel: alt, controls });
}
