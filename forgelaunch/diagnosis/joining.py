"""Ranks that do not get out of init_process_group because of what the script did to the store."""

import ipaddress
from collections.abc import Mapping

from forgelaunch.diagnosis.evidence import Progress
from forgelaunch.diagnosis.fault import Fault, FaultKind
from forgelaunch.text import listed, ranks_text

SECOND_INIT = (
    "The script calls init_process_group a second time, and so may read stale keys of the first from the store."
)
SECOND_INIT_FIX = (
    "Initialise once, and make further groups with new_group. Or give each call a store of its own: "
    "init_process_group(store=PrefixStore(NAME, store), ...)."
)
_OWN_ADDRESS_FIX = "Leave MASTER_ADDR and MASTER_PORT as the launcher sets them, and give no tcp:// address."


def hopeless(progress: Mapping[int, Progress], machines: Mapping[int, str]) -> Fault | None:
    """Whether a rank looks for rank 0's store on a machine that is not rank 0's. `machines` has every rank."""
    if progress.get(0, Progress()).waiting != "init_process_group":
        return None
    for rank, each in progress.items():
        call = each.store_call
        is_of_whole_job = call is not None and (call.rank, call.size) == (rank, len(machines))
        if call and is_of_whole_job and _is_loopback(call.host) and machines[rank] != machines[0]:
            summary = f"The script has set its own address for the store, {call.address}. On each host that means "
            return Fault(FaultKind.HANG, summary + "the host itself, so the ranks cannot meet.", _OWN_ADDRESS_FIX)
    return None


def suspicion(progress: Mapping[int, Progress]) -> Fault | None:
    """A warning, for ranks that have waited for some time."""
    calling = {rank: each.store_call for rank, each in progress.items() if each.store_call}
    if calling:
        addresses = listed(dict.fromkeys(call.address for call in calling.values()), 3)
        summary = (
            f"The script has set its own address for the store, and {ranks_text(calling)} found none at {addresses}."
        )
        return Fault(FaultKind.HANG, summary, _OWN_ADDRESS_FIX)
    rejoining = any(each.rejoining and each.waiting == "init_process_group" for each in progress.values())
    if rejoining and all(each.waiting for each in progress.values()):
        return Fault(FaultKind.HANG, f"Every rank waits. {SECOND_INIT}", SECOND_INIT_FIX)
    return None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
