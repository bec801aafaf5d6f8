"""Which ranks the others wait for."""

from collections.abc import Iterator, Mapping, Sequence

from autotune.schema.records import Finding, RankResult

GAP = 0.1  # of the time: ranks whose waiting for data differs by less are alike
NAMED = 8


def about_ranks(ranks: Sequence[RankResult]) -> Iterator[Finding]:
    now = _behind({one: one.waiting for one in ranks})
    before = _behind({one: one.waiting_before for one in ranks if one.waiting_before is not None})
    if now:
        message = (
            f"The other ranks wait for {now}. Look at the storage and the cores there, and at"
            " whether its samples cost more."
        )
        yield Finding("slow-rank", message)
    elif before:
        message = f"With your settings, the other ranks waited for {before}."
        yield Finding("slow-rank", message)


def _behind(waiting: Mapping[RankResult, float]) -> str:
    least, most = min(waiting.values(), default=0.0), max(waiting.values(), default=0.0)
    if most - least < GAP:
        return ""
    slow = [one for one, share in waiting.items() if most - share < min(GAP, (most - least) / 2)]
    slow.sort(key=lambda one: -waiting[one])
    names = " and ".join(f"rank {one.rank} (on {one.node})" for one in slow[:NAMED])
    more = f" and {len(slow) - NAMED} more" if len(slow) > NAMED else ""
    shares = f"up to {most:.0%} of the time goes to waiting for data there, against {least:.0%}"
    return f"{names}{more}: {shares}"
