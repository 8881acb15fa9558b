// Sound in: one recorded question, or the open microphone of a call.
export const RATE = 24000;
const PROBLEMS = {
  NotAllowedError: "The microphone was refused. Allow it for this page in the browser's settings.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

function requireSecurePage() {
  if (!isSecureContext) throw new Error("Browsers give a page the microphone only on localhost or over HTTPS.");
}

async function open() {
  try {
    const audio = { echoCancellation: true, noiseSuppression: true };
    return await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    throw new Error(PROBLEMS[error.name] ?? `The microphone failed: ${error.message}`);
  }
}

function close(microphone) {
  microphone.getTracks().forEach((track) => track.stop());
}

// Gives `onSound` each piece of PCM in base64, until the result is called.
export async function listen(onSound, onLost) {
  requireSecurePage();
  const context = new AudioContext();
  let microphone;
  const stop = () => {
    if (microphone) close(microphone);
    context.close();
  };
  try {
    // First, so that no word is lost once the microphone is open.
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    microphone = await open();
    const capture = new AudioWorkletNode(context, "capture", {
      channelCount: 1, channelCountMode: "explicit", processorOptions: { rate: RATE },
    });
    capture.port.onmessage = ({ data }) => onSound(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
    // It writes only silence, but a browser need not run a node that leads nowhere.
    context.createMediaStreamSource(microphone).connect(capture).connect(context.destination);
    microphone.getTracks()[0].onended = onLost;
  } catch (error) {
    stop();
    throw error;
  }
  return stop;
}

// Starts recording. The result ends it, and gives a WAV file: not every stage reads WebM.
export async function record() {
  requireSecurePage();
  const microphone = await open(), recorder = new MediaRecorder(microphone);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = (e) => resolve(e.data)));
  recorder.start();
  return async () => {
    recorder.stop();
    close(microphone);
    const context = new OfflineAudioContext(1, 1, RATE);
    const sound = await context.decodeAudioData(await (await recorded).arrayBuffer());
    return wav(sound.getChannelData(0));
  };
}

function wav(samples) {
  const pcm = Int16Array.from(samples, (sample) => Math.max(-1, Math.min(1, sample)) * 32767);
  const words = (...values) => new Uint32Array(values), halves = (...v) => new Uint16Array(v);
  return new Blob([
    "RIFF", words(36 + pcm.byteLength), "WAVEfmt ", words(16), halves(1, 1),
    words(RATE, 2 * RATE), halves(2, 16), "data", words(pcm.byteLength), pcm,
  ]);
}

// Of a recording, both in base64.
export function withoutHeader(recording) {
  return btoa(atob(recording).slice(wav([]).size));
}
