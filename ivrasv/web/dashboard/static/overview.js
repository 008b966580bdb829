// Polls the overview's live calls and service states, and shows a warning while polling fails.

const POLL_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 15000;

const liveStatus = document.getElementById("live-status");
const staleWarning = document.getElementById("stale-warning");

// Returns the error message if the daemon responds with an error.
async function refreshLiveStatus() {
  const response = await fetch(liveStatus.dataset.url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  // A redirect means that the session has ended.
  if (response.redirected) return location.reload();
  const body = new DOMParser().parseFromString(await response.text(), "text/html").body;
  if (!response.ok) return body.querySelector("#error-detail").textContent;
  liveStatus.replaceChildren(...body.children);
}

while (true) {
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  if (document.hidden) continue;
  const errorMessage = await refreshLiveStatus().catch(() => "The daemon does not respond.");
  const warningText = errorMessage ? `${errorMessage} This page is out of date.` : "";
  // A screen reader announces every assignment, even of the same text.
  if (staleWarning.textContent !== warningText) staleWarning.textContent = warningText;
  staleWarning.hidden = !errorMessage;
  liveStatus.hidden = Boolean(errorMessage);
}
