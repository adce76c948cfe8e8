"""The status page. It is one file, and all text in it is escaped."""

from __future__ import annotations

import base64
import hashlib
import time
from collections.abc import Iterator
from html import escape

from envpool_mgr._observe import trouble, words
from envpool_mgr._observe.incidents import Incident
from envpool_mgr._observe.status import PoolStatus, SlotStatus

_WINDOW_SECONDS = 3600.0
_MAX_SLOTS = 256
_STYLE = """
:root { color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }
body { max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { margin: 0 } h2 { margin: 1.5rem 0 .4rem; font-size: 1.1rem }
table { width: 100%; border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: .35rem .8rem 0 0; white-space: nowrap }
td:last-child, td:nth-child(5) { white-space: normal; overflow-wrap: anywhere }
th, small { opacity: .7; font-weight: normal }
svg { width: 100%; height: 12px; display: block; background: #8882 } small svg { width: 12px;
  display: inline; margin: 0 .3rem -1px .8rem }
rect { fill: #999 } .ready { fill: #2f9e6b } .starting { fill: #4c8fe0 } .suspect { fill: #e6b422 }
.stopping, .backoff, .mark { fill: #d63b3b } .mark { stroke: #d63b3b; stroke-width: 3 }
details { border-top: 1px solid #8884; padding: .3rem 0; overflow-wrap: anywhere }
summary { cursor: pointer } pre { white-space: pre-wrap; background: #8882; padding: .7rem }
.alarm { background: #d63b3b; color: white; padding: .6rem; white-space: pre-wrap;
  overflow-wrap: anywhere }
.alarm, .cost { font-size: 1.2rem } .cost { font-weight: 600; margin-bottom: 0 }
"""
_SCRIPT = """
async function refresh() {
  try {
    const reply = await fetch(location.origin + location.pathname,
      {signal: AbortSignal.timeout(10000)});
    if (!reply.ok) throw new Error();
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const {id} of document.querySelectorAll("details[open]"))
      fresh.getElementById(id)?.setAttribute("open", "");
    if (getSelection().isCollapsed)
      document.querySelector("main").replaceWith(fresh.querySelector("main"));
    document.getElementById("stale").hidden = true;
  } catch {
    document.getElementById("stale").hidden = false;
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
"""


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    "Content-Security-Policy": f"default-src 'none'; connect-src 'self'; img-src data:; "
    f"style-src {_allowed(_STYLE)}; script-src {_allowed(_SCRIPT)}; frame-ancestors 'none'",
}


def render(status: PoolStatus) -> bytes:
    now = time.time()
    start = max(status.started_at, now - _WINDOW_SECONDS)
    # In a large pool, those that are down or have failed.
    slots = sorted(
        words.shown_slots(status), key=lambda s: (s.state == "ready", not s.last_incident)
    )
    slots = sorted(slots[:_MAX_SLOTS], key=lambda slot: slot.slot)
    legend = {"ready": "ready", "starting": "starting", "suspect": "suspect"}
    legend |= {"backoff": "down, or an incident", "stopped": "stopped"}
    parts = [
        '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">',
        f'<title>{escape(status.name)} · envpool-mgr</title><link rel="icon" href="data:,">',
        f'<style>{_STYLE}</style><p id="stale" class="alarm" hidden>',
        "The pool does not answer. This is how it last stood.</p>",
        f"<main><h1>{escape(status.name)}</h1>",
        f'<p class="alarm">{escape(alarm)}</p>' if (alarm := trouble.alarm(status)) else "",
        f'<p class="cost">{escape(words.cost(status))}</p><p>{escape(words.headline(status))}</p>',
        f"<h2>{len(slots)} of {status.size} slots</h2>" if len(slots) < status.size else "",
        "<table><tr>",
        *(f"<th>{heading}" for heading in words.SLOT_HEADINGS),
        *(part for slot in slots for part in _slot(slot, status.incidents, start, now)),
        f"</table><p><small>Timelines: the {words.span(now - start)} up to {words.moment(now)}.",
        *(
            f'<svg><rect class="{state}" width="12" height="12"/></svg>{text}'
            for state, text in legend.items()
        ),
        "</small></p><h2>Recent incidents</h2>",
        *(map(_incident, reversed(status.incidents)) if status.incidents else ["<p>None.</p>"]),
        f"</main><script>{_SCRIPT}</script></html>",
    ]
    return "".join(parts).encode(errors="replace")


def _slot(
    slot: SlotStatus, incidents: tuple[Incident, ...], start: float, now: float
) -> Iterator[str]:
    def x(moment: float) -> float:
        return 100 * max(0.0, moment - start) / max(now - start, 1e-6)

    yield "<tr>" + "".join(f"<td>{escape(cell)}" for cell in words.slot_row(slot))
    yield f'<tr><td><td colspan="{len(words.SLOT_HEADINGS) - 1}"><svg role="img">'
    ends = [at for at, _ in slot.timeline[1:]] + [now]
    for (began, state), ended in zip(slot.timeline, ends, strict=False):
        if ended > start:
            place = f'x="{x(began):.3f}%" width="{x(ended) - x(began):.3f}%" height="12"'
            text = f"{state} for {words.span(ended - began)} from {words.moment(began)}"
            yield f'<rect class="{state}" {place}><title>{text}</title></rect>'
    for incident in incidents:
        if incident.slot == slot.slot and incident.time > start:
            place = f'x="{x(incident.time):.3f}%" width="1" height="12"'
            yield f'<rect class="mark" {place}><title>{escape(incident.detail)}</title></rect>'
    yield "</svg>"


def _incident(incident: Incident) -> str:
    slot = "" if incident.slot is None else f"slot {incident.slot}, "
    what = escape(f"{slot}{incident.event}, {incident.kind}:")
    return (
        f'<details id="at-{incident.time!r}"><summary>{words.moment(incident.time)} <b>{what}</b> '
        f"{escape(incident.detail)}</summary><pre>{escape(words.in_full(incident))}</pre></details>"
    )
