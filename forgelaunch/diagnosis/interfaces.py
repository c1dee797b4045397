"""What is wrong with the interfaces that the hosts have, or were asked to use."""

from collections.abc import Mapping
from dataclasses import replace

from forgelaunch.diagnosis.fault import Fault, FaultKind, folded, host_fault, host_refusal
from forgelaunch.network import choice, grammar
from forgelaunch.network.choice import Network, Offer
from forgelaunch.text import listed


def unmet_requests(offers: Mapping[str, Offer]) -> list[Fault]:
    """A value that fits no host is bad input. One that fits some is a fault of the others."""
    problems = {host: problem for host, offer in offers.items() if (problem := _unmet(offer))}
    everywhere = len(problems) == len(offers)
    faults = []
    for host, problem in problems.items():
        said = f"cannot use the network that was asked for: {problem}."
        detail = f"Interfaces of {host} that are up and have an address: {_usable(offers[host])}"
        if everywhere:
            faults.append(host_refusal(host, said, detail=detail))
        else:
            faults.append(host_fault(FaultKind.INTERFACE, host, said, detail=detail))
    return folded(faults)


def nothing_shared(offers: Mapping[str, Offer]) -> Fault:
    bare = tuple(host for host, offer in offers.items() if not choice.candidates({host: offer}))
    shown = list(bare or offers)[:8]
    detail = "\n".join(f"{host}: {_usable(offers[host])}" for host in shown)
    if 0 < len(bare) < len(offers):
        summary = f"{listed(bare)}: no interface that other hosts could reach is up."
        return Fault(FaultKind.INTERFACE, summary, "Bring the host's network up.", detail, bare).avoided_without(bare)
    summary = f"{listed(offers)} have no network in common: each needs an address of its own, in one family."
    return Fault(FaultKind.INTERFACE, summary, "Choose an --interface that all of them have.", detail, tuple(offers))


def advised(fault: Fault, offers: Mapping[str, Offer], working: Network) -> Fault:
    """`fault`, as the fault of a chosen value, now that another network is known to work."""
    names = list(dict.fromkeys(endpoint.interface for endpoint in working.values()))
    request = next((offer.request for offer in offers.values() if offer.request), None)
    chosen = f"{request.value} from {request.origin}" if request else "GLOO_SOCKET_IFNAME"
    if request and request.read_by_nccl and any(len(choice.matches(offer)) > 1 for offer in offers.values()):
        chosen += " matches by prefix, and NCCL uses every match. It"
    how = f"--interface {names[0]}" if len(names) == 1 else "[interfaces] in the settings"
    fix = f"{chosen} does not work, but {listed(names)} would: unset it to have that picked, or use {how}."
    kind = FaultKind.INPUT if fault.kind == FaultKind.INPUT else FaultKind.INTERFACE
    return replace(fault, kind=kind, fix=fix)


def _unmet(offer: Offer) -> str:
    if offer.request and not offer.hands_off and not choice.matches(offer):
        why = grammar.why_nothing(offer.request, offer.interfaces)
        return f"the interface {offer.request.value} from {offer.request.origin} {why}"
    usable = {each.name for each in offer.interfaces if each.usable}
    if offer.gloo_names and not offer.hands_off and not usable.issuperset(offer.gloo_names.split(",")):
        return f"GLOO_SOCKET_IFNAME={offer.gloo_names} must hold exact names of interfaces that are up"
    return ""


def _usable(offer: Offer) -> str:
    return ", ".join(str(each) for each in offer.interfaces if each.usable) or "none"
