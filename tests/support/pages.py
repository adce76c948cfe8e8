"""Reads a pool's status page and its metrics."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def fetch(url, headers=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers=headers or {}), timeout=30) as reply:
        return reply.read().decode()


def scrape(url):
    """A function that sums the page's samples of one name that have the given labels."""
    samples = [s for family in text_string_to_metric_families(fetch(url)) for s in family.samples]

    def total(name, **labels):
        found = [
            sample.value
            for sample in samples
            if sample.name == f"envpool_mgr_{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"the page has no {name} with {labels}"
        return sum(found)

    return total
