"""Digest authentication (RFC 3261 §22, RFC 8760). This is the only module that imports aiosipua."""

from dataclasses import dataclass, field

import aiosipua

from ivrasv.telephony.sip.message import Header, SipMessage


@dataclass(frozen=True, slots=True)
class Credentials:
    user: str
    password: str = field(repr=False)


def build_authorization(response: SipMessage, credentials: Credentials, uri: str) -> Header | None:
    """Return the header that answers the first supported challenge in a 401 or 407 (RFC 8760 §2.4)."""
    from_proxy = response.status_code == 407
    digest_auth = aiosipua.SipDigestAuth(credentials.user, credentials.password)
    for value in response.get_headers("proxy-authenticate" if from_proxy else "www-authenticate"):
        challenge = aiosipua.parse_auth(value)
        challenge.params = {name.lower(): parameter for name, parameter in challenge.params.items()}
        if authorization := aiosipua.build_credentials(digest_auth, challenge, response.method, uri):
            header_name = "Proxy-Authorization" if from_proxy else "Authorization"
            return header_name, aiosipua.stringify_auth(authorization)
    return None


def is_nonce_stale(response: SipMessage) -> bool:
    """Return whether a challenge rejects the nonce and not the password (RFC 7616 §3.3)."""
    challenges = response.get_headers("www-authenticate") + response.get_headers("proxy-authenticate")
    return any(
        "stale=true" in challenge.lower().replace('"', "").replace(" ", "") for challenge in challenges
    )
