// One call from the browser: its microphone, its WebSocket, and a timeout for every step that can stall.

import { AudioDevice } from "./audio-device.js";

const DAEMON_TIMEOUT_MS = 15000;
const PERMISSION_TIMEOUT_MS = 30000;
const HANG_UP_TIMEOUT_MS = 2000;
const SILENCE_WARNING_MS = 3000;
// This is shorter than the daemon's no-input timeout, which would count the password as failed.
const DEAD_MICROPHONE_TIMEOUT_MS = 5000;
const MICROPHONE_CHECK_INTERVAL_MS = 200;

const DAEMON_UNREACHABLE = "The daemon cannot be reached. Check that it is running, and try again.";
const MICROPHONE_ERROR_MESSAGES = {
  NotAllowedError: "The browser may not use the microphone. Allow it for this page, and try again.",
  NotFoundError: "The browser found no microphone.",
};

export class BrowserCall {
  #audioDevice = new AudioDevice();
  #finalMessage = Promise.withResolvers();
  #listener;
  #socket;
  #timer;
  #microphoneCheckTimer;
  #isEnding = false;
  #lastFrameTime;
  #lastSignalTime;
  #answerStartTime = Infinity;

  // `listener` has the methods onState(state), onMessage(message), onFrame(frame) and onSilence(isSilent).
  constructor(listener) {
    this.#listener = listener;
  }

  // Resolves to the call's final message, which is the only one with an explanation.
  async run(url, callRequest) {
    this.#start(url, callRequest).catch((error) =>
      this.#fail(MICROPHONE_ERROR_MESSAGES[error.name] ?? `The microphone cannot be opened: ${error.message}`),
    );
    const finalMessage = await this.#finalMessage.promise;
    clearTimeout(this.#timer);
    clearInterval(this.#microphoneCheckTimer);
    this.#audioDevice.close();
    this.#socket?.close();
    return finalMessage;
  }

  send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(message);
  }

  hangUp() {
    this.#end("hang-up", "You hung up.");
  }

  async #start(url, callRequest) {
    this.#enterState("dialling", DAEMON_TIMEOUT_MS, DAEMON_UNREACHABLE);
    await this.#audioDevice.loadWorklet().catch(() => this.#fail(DAEMON_UNREACHABLE));
    if (this.#isEnding) return;
    const unanswered = "The browser's request to use the microphone was not answered. Allow it, and try again.";
    this.#enterState("permission", PERMISSION_TIMEOUT_MS, unanswered);
    await this.#audioDevice.openMicrophone(
      (frame) => this.#handleFrame(frame),
      () => this.#reportMicrophoneLoss(),
    );
    if (this.#isEnding) return;
    this.#enterState("dialling", DAEMON_TIMEOUT_MS, DAEMON_UNREACHABLE);
    this.#socket = new WebSocket(url);
    this.#socket.binaryType = "arraybuffer";
    this.#socket.onclose = () => this.#fail(`${DAEMON_UNREACHABLE} A proxy must forward WebSockets.`);
    this.#socket.onmessage = ({ data }) => this.#handleMessage(data);
    this.#socket.onopen = () => {
      this.#socket.onclose = () => this.#fail("The connection to the daemon was lost.");
      this.send(JSON.stringify(callRequest));
      this.#lastFrameTime = this.#lastSignalTime = performance.now();
      this.#microphoneCheckTimer = setInterval(() => this.#checkMicrophone(), MICROPHONE_CHECK_INTERVAL_MS);
    };
  }

  #handleMessage(data) {
    const message = data instanceof ArrayBuffer ? undefined : JSON.parse(data);
    if (message?.explanation) return this.#finish(message);
    if (this.#isEnding) return;
    // The daemon sends a frame every 20 ms, even of silence.
    this.#setTimeout(DAEMON_TIMEOUT_MS, "The daemon stopped responding, so the call was ended.");
    if (!message) return this.#audioDevice.playFrame(new Int16Array(data));
    this.#answerStartTime = message.kind === "answer" ? performance.now() : Infinity;
    this.#listener.onMessage(message);
  }

  #handleFrame(frame) {
    this.#lastFrameTime = performance.now();
    if (frame.some(Boolean)) this.#lastSignalTime = this.#lastFrameTime;
    this.#listener.onFrame(frame);
    this.send(frame);
  }

  // A muted microphone sends zeros. So does a noise gate between words, so zeros end only an expected answer.
  #checkMicrophone() {
    if (this.#isEnding) return;
    const now = performance.now();
    this.#listener.onSilence(now - this.#lastSignalTime > SILENCE_WARNING_MS);
    const silentAnswerMs = now - Math.max(this.#lastSignalTime, this.#answerStartTime);
    if (Math.max(silentAnswerMs, now - this.#lastFrameTime) > DEAD_MICROPHONE_TIMEOUT_MS) this.#reportMicrophoneLoss();
  }

  #reportMicrophoneLoss() {
    this.#end("microphone-lost", "The microphone stopped.");
  }

  // Releases the microphone at once, and then waits briefly for the daemon's outcome.
  #end(message, explanation) {
    if (this.#isEnding) return;
    if (this.#socket?.readyState !== WebSocket.OPEN) return this.#fail(`${explanation} No call was placed.`);
    this.#isEnding = true;
    this.#audioDevice.closeMicrophone();
    this.send(message);
    this.#enterState("ending", HANG_UP_TIMEOUT_MS, `${explanation} The daemon has not reported the outcome.`);
  }

  #enterState(state, timeoutMs, timeoutExplanation) {
    this.#listener.onState(state);
    this.#setTimeout(timeoutMs, timeoutExplanation);
  }

  #setTimeout(timeoutMs, explanation) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#fail(explanation), timeoutMs);
  }

  #fail(explanation) {
    this.#finish({ explanation });
  }

  #finish(finalMessage) {
    this.#isEnding = true;
    this.#finalMessage.resolve(finalMessage);
  }
}
