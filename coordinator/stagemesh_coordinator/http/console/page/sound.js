// Speech out as it arrives, and a question in from the microphone.
const RECORDING_RATE = 24000;

export class Player {
  #context;
  #until = 0;
  #sources = new Set();

  constructor(onChange) {
    this.onChange = onChange;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  // Browsers let a page start sound only during a click or a key press.
  wake() {
    (this.#context ??= new AudioContext()).resume();
  }

  decode({ pcm, rate }) {
    const samples = new Int16Array(Uint8Array.from(atob(pcm), (c) => c.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: samples.length || 1, sampleRate: rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    return buffer;
  }

  play(buffer) {
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => this.#sources.delete(source) && this.onChange();
    const start = Math.max(this.#until, this.#context.currentTime + 0.03);
    source.start(start);
    this.#until = start + buffer.duration;
    this.#sources.add(source);
    this.onChange();
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#until = 0;
    this.onChange();
  }
}

// Starts recording. The result ends it, and gives a WAV file: not every stage reads WebM.
export async function record() {
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(microphone);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = (e) => resolve(e.data)));
  recorder.start();
  return async () => {
    recorder.stop();
    microphone.getTracks().forEach((track) => track.stop());
    const context = new OfflineAudioContext(1, 1, RECORDING_RATE);
    const sound = await context.decodeAudioData(await (await recorded).arrayBuffer());
    return wav(sound.getChannelData(0));
  };
}

function wav(samples) {
  const pcm = Int16Array.from(samples, (sample) => Math.max(-1, Math.min(1, sample)) * 32767);
  const words = (...values) => new Uint32Array(values), halves = (...v) => new Uint16Array(v);
  return new Blob([
    "RIFF", words(36 + pcm.byteLength), "WAVEfmt ", words(16), halves(1, 1),
    words(RECORDING_RATE, 2 * RECORDING_RATE), halves(2, 16), "data", words(pcm.byteLength), pcm,
  ]);
}
