// The browser's microphone and speaker, as frames of 16-bit PCM at 8 kHz.

export const PCM_FULL_SCALE = 32768;

const SAMPLE_RATE_HZ = 8000;
const PLAYOUT_DELAY_SECONDS = 0.08;
const MAX_PLAYOUT_DELAY_SECONDS = 0.4;

export class AudioDevice {
  // Construct this in a click handler, because a browser starts audio only after a user gesture.
  #inputContext = new AudioContext();
  #outputContext = new AudioContext({ sampleRate: SAMPLE_RATE_HZ });
  #microphoneStream;
  #isMicrophoneClosed = false;
  #nextFrameTime = 0;

  // Fetches the capture worklet from the daemon. A rejection is a network error, not a microphone error.
  loadWorklet() {
    return this.#inputContext.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  }

  // Calls onFrame with each 20 ms Int16Array, and onEnded if the device is unplugged or permission is revoked.
  async openMicrophone(onFrame, onEnded) {
    // Noise suppression and gain control would distort the voice.
    const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: false, autoGainControl: false };
    const context = this.#inputContext;
    this.#microphoneStream = await navigator.mediaDevices.getUserMedia({ audio });
    // The user can grant permission after the call was cancelled.
    if (this.#isMicrophoneClosed) return this.closeMicrophone();
    for (const track of this.#microphoneStream.getTracks()) track.addEventListener("ended", onEnded);
    const captureNode = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
    captureNode.port.onmessage = ({ data }) => this.#isMicrophoneClosed || onFrame(data);
    context.createMediaStreamSource(this.#microphoneStream).connect(captureNode).connect(context.destination);
  }

  playFrame(frame) {
    const now = this.#outputContext.currentTime;
    if (this.#nextFrameTime < now) this.#nextFrameTime = now + PLAYOUT_DELAY_SECONDS;
    // After a network stall, dropping silent frames reduces the delay.
    if (this.#nextFrameTime > now + MAX_PLAYOUT_DELAY_SECONDS && !frame.some(Boolean)) return;
    const buffer = new AudioBuffer({ length: frame.length, sampleRate: SAMPLE_RATE_HZ });
    buffer.copyToChannel(Float32Array.from(frame, (sample) => sample / PCM_FULL_SCALE), 0);
    const source = new AudioBufferSourceNode(this.#outputContext, { buffer });
    source.connect(this.#outputContext.destination);
    source.start(this.#nextFrameTime);
    this.#nextFrameTime += buffer.duration;
  }

  closeMicrophone() {
    this.#isMicrophoneClosed = true;
    this.#microphoneStream?.getTracks().forEach((track) => track.stop());
  }

  // Releases the microphone immediately, and the speaker once the queued audio has played.
  close() {
    this.closeMicrophone();
    this.#inputContext.close();
    setTimeout(() => this.#outputContext.close(), 1000 * MAX_PLAYOUT_DELAY_SECONDS);
  }
}
