// An audio worklet: the microphone as 16-bit pieces at the rate that is asked for.
// It converts the rate itself, since older Firefox connects a microphone to no context of another.
const PIECE_SECONDS = 0.04;
// Of the low-pass filter, a windowed sinc: its zeros on each side, and its table's steps for each.
const ZEROS = 12, STEPS = 128;
const FILTER = Float32Array.from({ length: ZEROS * STEPS + 1 }, (_, step) => {
  const x = (Math.PI * step) / STEPS;
  return step ? (Math.sin(x) / x) * Math.cos(x / ZEROS / 2) ** 2 : 1;
});

registerProcessor("capture", class extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate } }) {
    super();
    this.stride = sampleRate / rate;
    this.cutoff = 0.9 * Math.min(1, 1 / this.stride);
    this.reach = ZEROS / this.cutoff;
    // The input that is still needed, and the place in it of the next sample out.
    this.input = [];
    this.at = 0;
    this.piece = new Int16Array(rate * PIECE_SECONDS);
    this.filled = 0;
  }

  process([[samples = []]]) {
    this.input.push(...samples);
    for (; this.at + this.reach < this.input.length; this.at += this.stride) {
      this.piece[this.filled++] = Math.max(-1, Math.min(1, this.filtered())) * 32767;
      if (this.filled < this.piece.length) continue;
      this.port.postMessage(this.piece);
      this.filled = 0;
    }
    this.at -= this.input.splice(0, Math.floor(this.at - this.reach)).length;
    return true;
  }

  filtered() {
    const { input, at, reach, cutoff } = this;
    let sum = 0;
    for (let index = Math.max(0, Math.ceil(at - reach)); index <= at + reach; index++) {
      sum += input[index] * FILTER[Math.round(Math.abs(index - at) * cutoff * STEPS)];
    }
    return sum * cutoff;
  }
});
