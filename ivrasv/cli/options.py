"""Options that several commands share.

They are plain aliases, because Typer does not resolve `type` statements.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ivrasv.common.limits import MAX_FALSE_ACCEPT_RATE, MIN_FALSE_ACCEPT_RATE
from ivrasv.errors import InputError

if TYPE_CHECKING:
    from ivrasv.services.admin.tokens import Role

ConfigFileOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Read the settings from this TOML file.")
]
DataDirectoryOption = Annotated[
    Path | None,
    typer.Option("--data", metavar="DIR", help="Use this data directory, which contains the store."),
]
SipAddressOption = Annotated[
    str | None, typer.Option("--sip", metavar="HOST:PORT", help="Listen for SIP calls on this address.")
]
HttpAddressOption = Annotated[
    str | None,
    typer.Option("--http", metavar="HOST:PORT", help="Serve the API and the dashboard on this address."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RoleOption = Annotated[
    str, typer.Option("--role", metavar="ROLE", help="Grant this role: read, pbx, help-desk or admin.")
]
ChannelOption = Annotated[
    int | None,
    typer.Option(
        "--channel", metavar="N", min=1, help="Read this channel of multi-channel audio. The first is 1."
    ),
]
PackOption = Annotated[
    str,
    typer.Option("--pack", metavar="PACK", help="Use this language pack: a bundled name or a directory."),
]
UnitSetOption = Annotated[
    str,
    typer.Option("--units", metavar="NAME", help="Use this unit set of the pack, such as digits or letters."),
]
RecipeOption = Annotated[
    str, typer.Option("--recipe", metavar="RECIPE", help="Use this recipe: a bundled name or a TOML file.")
]
FalseAcceptRateOption = Annotated[
    float,
    typer.Option(
        "--false-accepts",
        metavar="RATE",
        help="Set the threshold for this false-accept rate, a fraction "
        f"from {MIN_FALSE_ACCEPT_RATE:f} to {MAX_FALSE_ACCEPT_RATE}.",
    ),
]


def parse_role(role_name: str) -> Role:
    """Convert the value of `--role`, ignoring case."""
    from ivrasv.services.admin.tokens import Role

    if role_name.lower() not in Role:
        raise InputError(f"--role: there is no role {role_name!r}. Choose from {', '.join(Role)}.")
    return Role(role_name.lower())
