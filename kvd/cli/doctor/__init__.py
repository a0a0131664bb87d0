"""`kvd doctor`: checks the running daemon, or else whether these settings could start one."""

import sys

from kvd_client import Client, KvdError

from ...settings import Settings
from ..status import TIMEOUT
from . import gpus, machine, network
from .findings import FAIL, Finding


def run(settings: Settings) -> None:
    status, refusal = None, None
    try:
        with Client(settings.run_dir, timeout=TIMEOUT, operator=True) as client:
            status = client.status()
    except KvdError as error:
        refusal = error
    findings: list[Finding] = []
    for part in (
        machine.daemon(settings, status, refusal),
        machine.check(settings, status),
        gpus.check(),
    ):
        findings += part
    findings += network.check(settings, status)
    for each in findings:
        print(f"{each.level:<5} {each.subject:<11}{each.found}", flush=True)
        if each.fix:
            print(f"{'':<12}fix: {each.fix}", flush=True)
    if failures := sum(each.level == FAIL for each in findings):
        sys.exit(f"kvd: {failures} of {len(findings)} checks failed")
