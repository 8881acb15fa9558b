// Speech out, as it arrives.
export class Player {
  #context;
  #rate;
  #until = 0;
  #sources = new Set();

  constructor(onChange) {
    this.onChange = onChange;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  // Browsers let a page start sound only during a click or a key press.
  // Pieces that have the context's own rate join without a click.
  wake(rate) {
    if (!this.#context || rate !== this.#rate) {
      this.stop();
      this.#context?.close();
      this.#context = new AudioContext({ sampleRate: (this.#rate = rate) });
    }
    this.#context.resume();
  }

  decode({ pcm, rate }) {
    const samples = new Int16Array(Uint8Array.from(atob(pcm), (c) => c.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: samples.length || 1, sampleRate: rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    return buffer;
  }

  // The result says whether the piece has yet to end, and its `stop` how many seconds were played.
  play(buffer) {
    const context = this.#context, rate = context.sampleRate;
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => this.#sources.delete(source) && this.onChange();
    const start = Math.max(this.#until, Math.ceil((context.currentTime + 0.03) * rate) / rate);
    source.start(start);
    this.#until = start + buffer.duration;
    this.#sources.add(source);
    this.onChange();
    const stop = () => {
      if (!this.#sources.delete(source)) return buffer.duration;
      source.stop();
      if (!this.playing) this.#until = 0;
      return Math.max(0, Math.min(context.currentTime - start, buffer.duration));
    };
    return { isLeft: () => this.#sources.has(source), stop };
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#until = 0;
    this.onChange();
  }
}
