"""The `ivrasv doctor` command."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from ivrasv.cli.options import (
    ConfigFileOption,
    DataDirectoryOption,
    HttpAddressOption,
    JsonOption,
    SipAddressOption,
)
from ivrasv.common.escaping import escape_control_characters

app = typer.Typer()


@app.command("doctor")
def check_deployment(
    config_path: ConfigFileOption = None,
    data_directory: DataDirectoryOption = None,
    sip_address: SipAddressOption = None,
    http_address: HttpAddressOption = None,
    place_calls: Annotated[
        bool, typer.Option("--call/--no-call", help="Place test calls, which take a few seconds.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Check the deployment and print a remedy for each failure. The exit status is 1 if a check fails."""
    from ivrasv.doctor.checks import run_checks

    results = []
    for result in run_checks(config_path, data_directory, sip_address, http_address, place_calls=place_calls):
        results.append(result)
        if not as_json:
            print(
                f"{result.status:4}  {result.check:9}  {escape_control_characters(result.message)}",
                flush=True,
            )
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    sys.exit(1 if any(result.status == "fail" for result in results) else 0)
