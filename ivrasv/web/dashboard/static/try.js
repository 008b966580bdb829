// The "Try it" page. It starts a call, and shows its state, captions and outcome.

import { PCM_FULL_SCALE } from "./audio-device.js";
import { BrowserCall } from "./browser-call.js";

const callForm = document.getElementById("call-form");
const callPanel = document.getElementById("call-panel");
const stateLabel = document.getElementById("call-state");
const progressLabel = document.getElementById("enrolment-progress");
const caption = document.getElementById("caption");
const unitList = document.getElementById("units");
const levelMeter = document.getElementById("input-level");
const silenceWarning = document.getElementById("silence-warning");
const dtmfButtons = document.getElementById("dtmf-buttons");
const outcomePanel = document.getElementById("outcome");

const METER_DECAY_DB_PER_FRAME = 1;
const STATE_LABELS = {
  idle: "No call",
  permission: "Waiting for the microphone",
  dialling: "Calling",
  prompt: "Listen",
  answer: "Say it now",
  choice: "Your choice",
  busy: "One moment",
  ending: "Hanging up",
};
const CAPTIONED_STATES = ["prompt", "answer", "choice"];

let call;

function setState(state) {
  callPanel.dataset.state = state;
  if (stateLabel.textContent !== STATE_LABELS[state]) stateLabel.textContent = STATE_LABELS[state];
  callForm.querySelector("fieldset").disabled = state !== "idle";
  dtmfButtons.hidden = state === "idle";
  if (!CAPTIONED_STATES.includes(state)) clearCaption();
  if (state === "permission") caption.textContent = "If the browser asks, allow it to use the microphone.";
}

function clearCaption() {
  caption.textContent = "";
  unitList.replaceChildren();
  showConsentButtons(false);
}

function showConsentButtons(isVisible) {
  for (const button of dtmfButtons.querySelectorAll("[data-consent]")) button.hidden = !isVisible;
}

function showMessage({ kind, name, wording, is_first: isFirst, progress }) {
  if (kind !== "sentence" && kind !== "unit") return setState(kind);
  // The notice stays beside the consent question that follows it.
  const followsNotice = name === "consent" && caption.dataset.lastName === "notice";
  if (isFirst && !followsNotice) clearCaption();
  caption.dataset.lastName = name;
  setState("prompt");
  showConsentButtons(name === "consent");
  showProgress(progress);
  if (kind === "sentence") caption.append(`${wording} `);
  else unitList.append(Object.assign(document.createElement("span"), { textContent: name }));
}

function showProgress(progress) {
  progressLabel.hidden = !progress;
  if (!progress) return;
  const { completed_count: value, total_count: max } = progress;
  Object.assign(progressLabel.querySelector("progress"), { max, value });
  progressLabel.querySelector("span").textContent = `${value} of ${max} answers recorded`;
}

function showOutcome({ result = "error", explanation, record_url: recordUrl }) {
  setState("idle");
  showProgress(null);
  silenceWarning.hidden = true;
  levelMeter.value = levelMeter.min;
  outcomePanel.className = `verdict ${result}`;
  outcomePanel.querySelector("p").textContent = explanation;
  Object.assign(outcomePanel.querySelector("a"), { href: recordUrl ?? "", hidden: !recordUrl });
  outcomePanel.hidden = false;
  outcomePanel.scrollIntoView({ block: "nearest" });
}

function showLevel(frame) {
  const power = frame.reduce((sum, sample) => sum + (sample / PCM_FULL_SCALE) ** 2, 0) / frame.length;
  levelMeter.value = Math.max(10 * Math.log10(power), levelMeter.value - METER_DECAY_DB_PER_FRAME);
}

async function placeCall(purpose) {
  if (call || !callForm.reportValidity()) return;
  const { account, replace } = callForm.elements;
  const callRequest = { purpose, account: account.value.trim(), replace: replace.checked };
  // Replacing a voice is destructive, so it is chosen again for each call.
  replace.checked = false;
  outcomePanel.hidden = true;
  call = new BrowserCall({
    onState: setState,
    onMessage: showMessage,
    onFrame: showLevel,
    onSilence: (isSilent) => (silenceWarning.hidden = !isSilent),
  });
  const finalMessage = call.run(location.origin.replace("http", "ws") + callForm.dataset.websocketPath, callRequest);
  callPanel.focus({ preventScroll: true });
  callPanel.scrollIntoView({ block: "nearest" });
  showOutcome(await finalMessage);
  call = undefined;
}

// Verify is the only submit button, so Enter never enrols.
callForm.addEventListener("submit", (event) => {
  event.preventDefault();
  placeCall("verify");
});
callForm.elements.enrol.addEventListener("click", () => placeCall("enrol"));
callForm.elements.account.addEventListener("input", () => (callForm.elements.replace.checked = false));

dtmfButtons.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.value === "hang-up") call?.hangUp();
  else if (button) call?.send(button.value);
  // The button may be hidden next, and the panel must keep receiving key presses.
  callPanel.focus({ preventScroll: true });
});

callPanel.addEventListener("keydown", ({ key, repeat }) => {
  if (key === "Escape") call?.hangUp();
  else if (/^[0-9*#]$/.test(key) && !repeat) call?.send(key);
});
