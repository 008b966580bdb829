"""Session timers (RFC 4028), which end a call that neither side refreshes."""

from collections.abc import Callable

from ivrasv.telephony.sip.headers import parse_parameters
from ivrasv.telephony.sip.interfaces import LoopClock, RestartableTimer
from ivrasv.telephony.sip.message import Headers, SipMessage, parse_leading_int

MIN_SESSION_INTERVAL_SECONDS = 90

_RETRY_DELAY_SECONDS = 3
# The BYE precedes the expiry by this margin, or by a third of the interval if that is less (§10).
_MAX_EXPIRY_MARGIN_SECONDS = 32


def is_session_interval_too_small(request: SipMessage) -> bool:
    """Return whether to respond with 422, which only a peer that supports timers understands (§9)."""
    interval = parse_leading_int(request.get_header("session-expires"), MIN_SESSION_INTERVAL_SECONDS)
    return interval < MIN_SESSION_INTERVAL_SECONDS and _supports_timers(request)


class SessionTimer:
    """Calls `on_refresh_due` when the local side must refresh, and `on_expired` if no refresh succeeds."""

    def __init__(
        self, clock: LoopClock, on_refresh_due: Callable[[], None], on_expired: Callable[[], None]
    ) -> None:
        self._on_refresh_due = on_refresh_due
        self._on_expired = on_expired
        self._refresh_timer = RestartableTimer(clock)
        self._expiry_timer = RestartableTimer(clock)
        # 0 stands for an absent value in each of these.
        self._interval_seconds = 0
        self._min_interval_seconds = 0
        self._last_failure_code = 0

    def handle_request(self, request: SipMessage) -> Headers:
        """Restart the timer for a received INVITE or UPDATE, and return the headers for its 200 (§9)."""
        supported = _supports_timers(request)
        refresh_locally = not supported or _get_refresher(request) == "uas"
        self._restart_timers(request, refresh_locally=refresh_locally)
        if not self._interval_seconds:
            return []
        refresher = "uas" if refresh_locally else "uac"
        headers = [("Session-Expires", f"{self._interval_seconds};refresher={refresher}")]
        if supported:
            headers.append(("Require", "timer"))
        return headers

    def build_refresh_headers(self) -> Headers:
        """Return the headers for an outgoing refresh (§7.4)."""
        if not self._interval_seconds:
            return []
        interval_seconds = max(self._interval_seconds, self._min_interval_seconds)
        headers = [("Session-Expires", f"{interval_seconds};refresher=uac")]
        if self._min_interval_seconds:
            headers.append(("Min-SE", str(self._min_interval_seconds)))
        return headers

    def handle_success(self, response: SipMessage) -> None:
        """Restart the timer for the 2xx to an outgoing INVITE or UPDATE."""
        self._restart_timers(
            response,
            refresh_locally=_get_refresher(response) != "uas",
            default_interval_seconds=self._interval_seconds,
        )

    def handle_failure(self, response: SipMessage) -> None:
        """Retry a rejected refresh, unless its status code is repeated and is not 491 (§10)."""
        self._update_min_interval(response)
        if response.status_code != self._last_failure_code or response.status_code == 491:
            self.schedule_retry()
        self._last_failure_code = response.status_code

    def schedule_retry(self) -> None:
        self._refresh_timer.start(_RETRY_DELAY_SECONDS, self._on_refresh_due)

    def close(self) -> None:
        """Cancel the timers, and drop the callbacks to break the reference cycle with the session."""
        self._cancel_timers()
        self._on_refresh_due = self._on_expired = lambda: None

    def _cancel_timers(self) -> None:
        self._refresh_timer.cancel()
        self._expiry_timer.cancel()

    def _update_min_interval(self, message: SipMessage) -> None:
        min_se = parse_leading_int(message.get_header("min-se"), 0)
        self._min_interval_seconds = max(self._min_interval_seconds, min_se)

    def _restart_timers(
        self, message: SipMessage, *, refresh_locally: bool, default_interval_seconds: int = 0
    ) -> None:
        self._cancel_timers()
        self._update_min_interval(message)
        self._last_failure_code = 0
        requested_seconds = parse_leading_int(message.get_header("session-expires"), default_interval_seconds)
        if not requested_seconds:
            self._interval_seconds = 0
            return
        self._interval_seconds = max(requested_seconds, MIN_SESSION_INTERVAL_SECONDS)
        margin_seconds = min(_MAX_EXPIRY_MARGIN_SECONDS, self._interval_seconds / 3)
        self._expiry_timer.start(self._interval_seconds - margin_seconds, self._on_expired)
        if refresh_locally:
            self._refresh_timer.start(self._interval_seconds / 2, self._on_refresh_due)


def _supports_timers(request: SipMessage) -> bool:
    return request.has_token("supported", "timer") or request.has_token("require", "timer")


def _get_refresher(message: SipMessage) -> str:
    return parse_parameters(message.get_header("session-expires")).get("refresher", "").lower()
